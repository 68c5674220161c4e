"""How the console's files are served."""

import re
from pathlib import Path

import pytest
from fastapi import FastAPI

import saltern.frontends.http
from saltern.frontends.http import ServerContext, create_openai_router
from tests.http.serving import refusal, run_app, serve

FOLDER = Path(saltern.frontends.http.__file__).parent / "console"
TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def test_every_file_is_served_without_a_key_under_the_policy(served):
    files = {f"/console/{path.relative_to(FOLDER)}": path for path in FOLDER.rglob("*.*")}
    files["/"] = files.pop("/console/index.html")
    with serve(served, api_key="user") as server:
        for url, path in files.items():
            response = server.http.get(url)
            assert response.content == path.read_bytes()
            assert response.headers["content-type"].startswith(TYPES.get(path.suffix, "text/html"))
            assert response.headers["x-content-type-options"] == "nosniff"
            policy = response.headers["content-security-policy"]
            assert {"default-src 'none'", "frame-ancestors 'none'"} < set(policy.split("; "))
            assert not re.search(r"unsafe|\*|http", policy)


def test_an_unchanged_file_is_not_sent_again(server):
    tag = server.http.head("/").headers["etag"]
    again = server.http.get("/", headers={"if-none-match": f'"other", W/{tag}'})
    assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", tag)
    assert server.http.get("/console/logo.svg", headers={"if-none-match": tag}).status_code == 200


@pytest.mark.parametrize("name", ["", "shell", "index.html", "%2e%2e/app.py", "%00.js"])
def test_nothing_else_is_served(server, name):
    assert "no file" in refusal(server.http.get(f"/console/{name}"), 404)


def test_the_router_leaves_a_users_front_page_alone(served):
    app = FastAPI()
    app.include_router(create_openai_router(ServerContext(model=served)))
    app.get("/")(lambda: "mine")
    with run_app(app) as server:
        assert server.http.get("/").json() == "mine"
