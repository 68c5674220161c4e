"""The hand-off in OpenEngine's own fields: prefill_ready, kv.session, and Abort of a session."""

import pytest

from saltern.contracts.openengine import schema
from tests.grpc_api.client import ENDLESS, PROMPT, Client, Code, collect, refused
from tests.launch.commands import wait_for

Status = schema.AbortStatus
REQUEST = {
    "prompt": PROMPT * 3,
    "sampling": {"num_sequences": 2, "seed": 4},
    "response": {"return_output_logprobs": True},
}


@pytest.fixture(scope="module")
def nodes(fleet):
    lasting = ("--kv-session-timeout", 600)  # or a leak would expire while a test waits
    started = [fleet.serve("--role", role, *lasting) for role in ("prefill", "decode")]
    return [node.ready() for node in started]


@pytest.fixture
def prefill(nodes):
    client = Client(nodes[0].grpc)
    yield client
    if nodes[0].process.poll() is None:
        wait_for(lambda: client.is_idle() and not client("GetLoad").active_kv_sessions)


@pytest.fixture
def decode(nodes):
    client = Client(nodes[1].grpc)
    yield client
    wait_for(client.is_idle)


def session_of(prefill, salt, request=REQUEST):
    """The `kv` of the request that follows."""
    (ready,) = prefill.generate(**request, kv={"cache_salt": salt}).responses
    assert ready.HasField("prefill_ready") and ready.usage.completion_tokens == 0
    return {"session": ready.prefill_ready.kv_session, "cache_salt": salt}


def test_each_role_describes_itself_and_passes_a_probe(prefill, decode):
    for client, role in ((prefill, schema.EngineRole.PREFILL), (decode, schema.EngineRole.DECODE)):
        server = client("GetServerInfo")
        assert server.engine_role == role and server.kv_connector.enabled
        health = client("Health", include_inference_probe=True, role=role)
        assert health.state == schema.HealthState.READY


def test_the_decode_engine_pulls_the_prompt_and_answers_alike(prefill, decode):
    kv = session_of(prefill, "pulled")
    connector = prefill("GetServerInfo").kv_connector
    assert kv["session"].transfer_backend == connector.transfer_backend
    assert kv["session"].endpoints == connector.local_endpoints
    wait_for(lambda: prefill("GetLoad").active_kv_sessions == 1)
    pulled, local = decode.generate(**REQUEST, kv=kv), decode.generate(**REQUEST)
    assert [pulled.tokens(index) for index in (0, 1)] == [local.tokens(index) for index in (0, 1)]
    assert pulled.last.usage.cached_prompt_tokens >= pulled.last.usage.prompt_tokens - 16
    assert local.last.usage.cached_prompt_tokens == 0
    wait_for(lambda: not prefill("GetLoad").active_kv_sessions)
    for client in (prefill, decode):
        assert client("Abort", kv_session=kv["session"]).status == Status.ALREADY_FINISHED


def test_the_decode_engine_scores_the_prompt_if_that_is_asked(prefill, decode):
    request = REQUEST | {"response": {"return_prompt_logprobs": True}}
    pulled = decode.generate(**request, kv=session_of(prefill, "scored", request))
    assert pulled.events("prompt") == decode.generate(**request).events("prompt") != []


def test_an_aborted_session_is_freed_and_then_not_found(prefill, decode):
    kv = session_of(prefill, "aborted")
    assert prefill("Abort", kv_session=kv["session"]).status == Status.ABORTED
    error = decode.generate(**REQUEST, kv=kv).last.error
    assert (error.code, error.retryable) == (schema.ErrorCode.KV_SESSION_NOT_FOUND, False)


def test_the_decode_engine_can_abort_a_session_used_or_not(prefill, decode):
    unused = session_of(prefill, "unused")["session"]
    assert decode("Abort", kv_session=unused).status == Status.ABORTED
    request = ENDLESS | {"prompt": PROMPT, "stopping": {"max_tokens": 480, "ignore_eos": True}}
    kv = session_of(prefill, "used", request)
    stream = decode.accepted(**request, kv=kv)
    with refused(Code.NOT_FOUND, "Another request"):
        decode.generate(**request, kv=kv)
    assert decode("Abort", kv_session=kv["session"]).status == Status.ABORTED
    assert collect(stream).last.finished.reason == schema.FinishReason.CANCELLED


@pytest.mark.parametrize("change", [{"prompt": "Another"}, {"sampling": {"top_p": 7}}], ids=str)
def test_a_refused_request_frees_its_session(prefill, decode, change):
    with refused(Code.INVALID_ARGUMENT):
        decode.generate(**REQUEST | change, kv=session_of(prefill, "refused"))


def test_a_changed_reference_or_the_wrong_role_is_refused(prefill, decode):
    kv = session_of(prefill, "changed")
    token = kv["session"].session_id
    for session, words in (
        ({"session_id": token[:-9]}, "not a KV session"),
        ({"session_id": token, "transfer_backend": "nixl"}, "transfer_backend"),
        ({"session_id": token, "dp_rank": 1}, "dp_rank"),
        ({"session_id": token, "endpoints": [{"host": "127.0.0.1"}]}, "endpoints"),
    ):
        with refused(Code.INVALID_ARGUMENT, words):
            decode.generate(**REQUEST, kv=kv | {"session": session})
    with refused(Code.FAILED_PRECONDITION, "role"):
        prefill.generate(**REQUEST, kv=kv)
    assert decode.generate(**REQUEST, kv=kv).last.usage.cached_prompt_tokens


def test_a_transfer_from_a_dead_engine_is_an_error_event(prefill, decode, nodes):
    kv = session_of(prefill, "dead")
    nodes[0].kill()
    assert decode.generate(**REQUEST, kv=kv).last.error.code == schema.ErrorCode.KV_TRANSFER_FAILED
