"""Both ends of what two salterns add to OpenEngine, without a connection."""

import base64
import inspect
import math
import time
from dataclasses import fields, replace

import pytest

from saltern.contracts import errors
from saltern.contracts.errors import EngineError, InvalidRequest, Overloaded
from saltern.contracts.handoff import KvSession
from saltern.contracts.openengine import extension, schema
from saltern.contracts.request import (
    ACCEPTED,
    Delivered,
    Delta,
    Grammar,
    PromptReport,
    Resume,
    SpecDecCounters,
    TokenScore,
)
from saltern.contracts.tenancy import Tenant
from tests.engine.rig import make_request
from tests.transport.hosting import make_info

SESSION = KvSession(
    id=1, host="h", port=2, blocks=3, model="m", namespace="n", prompt="p", expires_at=4
)
PRIVILEGES = {
    "tenant": Tenant("a", 2, 0.5),
    "admitted": True,
    "resume": Resume(choices=(Delivered((1, 2)),), prompt_reported=True),
    "session_id": 7,
    "probe": True,
}


def written(request):
    message = schema.GenerateRequest(request_id="r")
    extension.write_request(message, request)
    return schema.GenerateRequest.FromString(message.SerializeToString())


def test_a_request_arrives_whole_and_on_the_clock_of_its_server():
    plain = make_request(5, seed=2**64 - 1, logit_bias=((3, -math.inf),), grammar=Grammar("x", "y"))
    request = replace(plain, kv_session=SESSION, created_s=1e12, **PRIVILEGES)
    before = time.monotonic()

    arrived = extension.read_request(written(request), operator=True, tenant=None)

    assert (arrived, arrived.key) == (request, request.key)
    assert before <= arrived.created_s <= time.monotonic()


def test_an_ordinary_key_gets_its_own_tenant_and_the_limits_of_http():
    def read(request):
        return extension.read_request(written(request), operator=False, tenant=Tenant("b"))

    request = replace(make_request(5, n=2, salt="s", stop=("a",)), kv_session=SESSION)
    assert read(request) == replace(request, tenant=Tenant("b"))
    assert read(request).key != request.key
    cases = {name: replace(request, **{name: value}) for name, value in PRIVILEGES.items()} | {
        "presence_penalty": make_request(5, presence_penalty=1e30),
        "logit_bias": make_request(5, logit_bias=((1, 1.0), (1, 2.0))),
        "allowed_token_ids": make_request(5, allowed_token_ids=(1, 1)),
    }
    for name, bad in cases.items():
        with pytest.raises(InvalidRequest) as caught:
            read(bad)
        assert caught.value.param == name


def test_a_malformed_or_foreign_extension_is_refused():
    def encoded(data):
        return {"version": extension.VERSION, "request": base64.b64encode(data).decode()}

    good = dict(written(make_request(5)).extra[extension.KEY].items())
    for part in (
        "text",
        {},
        good | {"version": "1.0"},
        good | {"request": 5},
        good | {"request": "é!"},
        good | {"request": good["request"][:40]},
        encoded(b"\x81\xa1x" + b"\x91" * 100_000),
    ):
        message = schema.GenerateRequest(extra={extension.KEY: part})
        with pytest.raises(InvalidRequest):
            extension.read_request(message, operator=True, tenant=None)
    message = written(make_request(5))
    message.sampling.seed = 1
    with pytest.raises(InvalidRequest, match="sampling cannot be combined"):
        extension.read_request(message, operator=True, tenant=None)


def test_a_reply_is_a_response_with_no_field_of_the_schema():
    scores = (TokenScore(1, -0.1, 2, ((3, -1e-300),)),)
    delta = Delta(
        choice=1,
        tokens=(1,),
        text=b"\xf0\x9f" * 9000,
        scores=scores,
        finish_reason="stop",
        stop_reason=0,
        prompt=PromptReport(3, scores, SESSION),
        spec_dec_counters=SpecDecCounters(1, 2),
    )
    assert all(getattr(delta, each.name) != each.default for each in fields(Delta))
    response = schema.GenerateResponse.FromString(extension.write_reply(delta))

    assert response.ListFields() == []
    assert extension.read_reply(response.SerializeToString(), Delta) == delta
    assert extension.read_reply(extension.write_reply(ACCEPTED), Delta) is ACCEPTED
    for data in (b"", b"\xff", b"\xc2\x3e\x01\xc1", b"\xc0\x3e\x01"):
        with pytest.raises(EngineError, match="malformed"):
            extension.read_reply(data, Delta)


def test_every_error_keeps_its_class_and_fields():
    class Unknown(Overloaded):
        pass

    plain = [kind("why") for _, kind in inspect.getmembers(errors, inspect.isclass)]
    for error in (*plain, InvalidRequest("é", param="n"), Unknown("full", retry_after_s=9)):
        with pytest.raises(errors.SalternError) as caught:
            extension.read_reply(extension.write_reply(error), Delta)
        assert type(caught.value) is (Overloaded if type(error) is Unknown else type(error))
        assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))


def test_discovery_tells_the_engine_and_refuses_another_release():
    server = schema.ServerInfo()
    assert extension.read_info(server) is None
    extension.write_info(server, make_info())
    assert extension.read_info(server) == make_info()
    server.extra[extension.KEY]["version"] = "2"
    with pytest.raises(EngineError, match="same release"):
        extension.read_info(server)
