"""Keys, operator routes, and web pages from elsewhere."""

import pytest

from saltern.contracts.errors import InvalidOption
from saltern.frontends.http import ServerContext
from tests.http.serving import CHAT, HELLO, refusal, serve

ALLOW = "access-control-allow-origin"


@pytest.fixture(scope="module")
def keyed(tiny_served):
    with serve(tiny_served, api_key="usér", admin_key="admin") as server:
        yield server


def bearer(key: str) -> dict[str, bytes]:
    return {"Authorization": f"Bearer {key}".encode()}


def test_a_refusal_says_how_to_send_a_key(keyed):
    response = keyed.http.get("/v1/models")
    assert "x-api-key" in refusal(response, 401)
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (bearer("usér"), 200),
        (bearer("admin"), 200),
        ({"Authorization": "bearer   admin"}, 200),
        ({"x-api-key": "usér".encode()}, 200),
        ({"x-api-key": "admin", **bearer("placeholder")}, 200),
        (bearer("usé"), 401),
        (bearer("usér2"), 401),
        ({"Authorization": "Basic admin"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"x-api-key": b"\xff\xfe"}, 401),
    ],
)
def test_ways_to_send_a_key(keyed, headers, status):
    assert keyed.http.get("/v1/models", headers=headers).status_code == status


def test_key_is_checked_before_the_body_is_read(keyed):
    with keyed.open(CHAT, b"{", "Content-Length: 1000") as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize(
    ("settings", "statuses"),  # with no key, a wrong one, the API key and the admin key
    [
        ({}, [200, 200, 200, 200]),
        ({"host": "0.0.0.0"}, [403, 403, 403, 403]),
        ({"api_key": "user"}, [401, 401, 403, 401]),
        ({"admin_key": "admin"}, [401, 401, 401, 200]),
        ({"api_key": "user", "admin_key": "admin", "host": "0.0.0.0"}, [401, 401, 403, 200]),
    ],
)
def test_operator_routes(tiny_served, settings, statuses):
    offers = [{}, bearer("wrong"), bearer("user"), bearer("admin")]
    with serve(tiny_served, **settings) as server:  # always listens on loopback
        assert [server.http.get("/server_info", headers=h).status_code for h in offers] == statuses
        assert server.http.get("/v1/models").status_code == (401 if "api_key" in settings else 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.test", "Origin": "http://example.test"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Host": "[:"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
)
def test_open_operator_routes_are_only_for_local_callers(server, headers, status):
    assert server.http.get("/server_info", headers=headers).status_code == status


def test_a_form_content_type_is_json_unless_from_a_foreign_page(server):
    def post(**headers):
        return server.http.post("/tokenize", content='{"prompt": "Hi"}', headers=headers)

    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert post().status_code == post(**form).status_code == 200
    assert "Content-Type" in refusal(post(**form, Origin="https://example.test"))
    assert "Content-Type" in refusal(post(Origin="https://example.test"))
    json = {"Content-Type": "application/json; charset=utf-8"}
    assert post(**json, Origin="https://example.test").status_code == 200


def test_keys_are_never_empty_or_printed(tiny_served):
    with pytest.raises(InvalidOption, match="api_key"):
        ServerContext(model=tiny_served, api_key="")
    assert "hush-1" not in repr(ServerContext(model=tiny_served, admin_key="hush-1"))


def ask_leave(server, path, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST" if path == CHAT else "GET",
        "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
    }
    return server.http.options(path, headers=headers)


def test_no_origin_is_allowed_by_default(server):
    assert ALLOW not in ask_leave(server, CHAT, "https://app.test").headers
    assert ALLOW not in server.http.get("/health", headers={"Origin": "https://app.test"}).headers


def test_an_allowed_origin_may_read_replies_and_errors(tiny_served):
    with serve(tiny_served, api_key="user", allowed_origins=["https://App.test/"]) as server:
        leave = ask_leave(server, CHAT, "https://app.test")  # a browser sends no key with this
        assert (leave.status_code, leave.headers[ALLOW]) == (200, "https://app.test")
        assert "authorization" in leave.headers["access-control-allow-headers"]
        assert ALLOW not in ask_leave(server, CHAT, "https://app.test.example").headers

        server.http.headers["Origin"] = "https://app.test"
        refused = server.post(CHAT, messages=HELLO)
        server.http.headers["x-api-key"] = "user"
        answered = server.post(CHAT, messages=HELLO, max_tokens=1, stream=True)
    for response, status in ((refused, 401), (answered, 200)):
        assert (response.status_code, response.headers[ALLOW]) == (status, "https://app.test")
        assert response.headers["access-control-expose-headers"] == "Retry-After, X-Request-Id"


@pytest.mark.parametrize("origins", [["*"], ["https://app.test"]])
@pytest.mark.parametrize(("admin_key", "status"), [(None, 403), ("admin", 200)])
def test_operator_routes_are_closed_to_allowed_origins(tiny_served, origins, admin_key, status):
    headers = {"Origin": "https://app.test", **bearer("admin")}
    with serve(tiny_served, admin_key=admin_key, allowed_origins=origins) as server:
        assert ALLOW in server.http.get("/v1/models", headers=headers).headers
        for path in ("/server_info", "/server%5Finfo"):
            assert ALLOW not in ask_leave(server, path, "https://app.test").headers
            response = server.http.get(path, headers=headers)
            assert (response.status_code, ALLOW in response.headers) == (status, False)


@pytest.mark.parametrize(
    "setting", [{"allowed_origins": ["app.test"]}, {"client_timeout_s": 0}, {"keep_alive_s": -1}]
)
def test_a_bad_setting_is_named(tiny_served, setting):
    with pytest.raises(InvalidOption, match=next(iter(setting))):
        ServerContext(model=tiny_served, **setting)
