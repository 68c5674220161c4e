"""A plain OpenEngine client, which holds every stream to the protocol's rules."""

from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from saltern.contracts.openengine import schema

Code = grpc.StatusCode

PROMPT = (
    "The salt pans of the coast lie in long rows, and the sea is let into each of them in turn."
)
# It outlasts any test, and so ends only when it is aborted.
ENDLESS = {
    "prompt": "Once",
    "sampling": {"num_sequences": 128},
    "stopping": {"max_tokens": 500, "ignore_eos": True},
}


@dataclass
class Result:
    responses: list

    def events(self, kind, index=None):
        found = [getattr(each, kind) for each in self.responses if each.HasField(kind)]
        return [each for each in found if index is None or each.output_index == index]

    def tokens(self, index=0):
        return [token for each in self.events("token", index) for token in each.tokens]

    def ids(self, index=0):
        return [token.token_id for token in self.tokens(index)]

    def text(self, index=0):
        return "".join(each.text for each in self.events("token", index))

    def finished(self, index=0):
        (event,) = self.events("finished", index)
        return event

    @property
    def last(self):
        return self.responses[-1]


def collect(stream) -> Result:
    result, ended = Result(list(stream)), set()
    *before, last = result.responses
    assert len({each.request_id for each in result.responses}) == 1
    assert last.WhichOneof("event") in ("finished", "prefill_ready", "error")
    assert last.HasField("usage")
    assert len(result.events("prompt")) <= 1
    for each in before:
        assert each.WhichOneof("event") in ("prompt", "token", "finished")
        assert not each.HasField("usage")
    for each in result.responses:
        if (kind := each.WhichOneof("event")) in ("token", "finished"):
            event = getattr(each, kind)
            assert event.HasField("output_index") and event.output_index not in ended
            if kind == "finished":
                ended.add(event.output_index)
                assert event.HasField("stop_match") == (event.reason == schema.FinishReason.STOP)
    if last.HasField("finished"):
        assert ended == set(range(len(ended)))
    usage = last.usage
    assert usage.completion_tokens == sum(len(each.tokens) for each in result.events("token"))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return result


class Client:
    """It has a connection of its own."""

    def __init__(self, address, key=None, roots=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.http2.bdp_probe", 0), ("grpc.max_reconnect_backoff_ms", 200)]
        if roots is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(roots), options
            )
        self.headers = [("authorization", f"Bearer {key}")] if key else []

    def __call__(self, name, headers=(), **fields):
        method = schema.METHODS[name]
        kind = self.channel.unary_stream if method.streams else self.channel.unary_unary
        call = kind(method.path, method.request.SerializeToString, method.response.FromString)
        return call(method.request(**fields), metadata=[*self.headers, *headers], timeout=90)

    def generate(self, **fields) -> Result:
        return collect(self("Generate", **fields))

    def accepted(self, name="Generate", **fields):
        stream = self(name, **fields)
        stream.initial_metadata()
        return stream

    def serving(self, service="") -> bool:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(self.channel).Check(request, timeout=90)
        return answer.status == answer.SERVING

    def is_idle(self) -> bool:
        load = self("GetLoad")
        return load.running_requests == load.queued_requests == load.used_kv_blocks == 0


@contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value
