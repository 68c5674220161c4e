"""Discovery, load, health, abort and KV events, on a server without keys."""

import os
import signal
import socket

import pytest
import zmq
from google.protobuf import descriptor_pb2, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from benchmarks.shared.process import free_port
from saltern import LLM
from saltern.contracts.kv_events import MEMORY, Created, Cursor, EventPage, KvEvent, Stored
from saltern.contracts.openengine import schema
from saltern.contracts.openengine.extension import read_info
from saltern.contracts.option_kinds import Endpoint
from saltern.contracts.tenancy import Namespace
from saltern.frontends import discovery
from saltern.frontends.grpc.events import BATCH_BYTES, batches
from tests.fleet.nodes import NAME
from tests.grpc_api.client import ENDLESS, Client, Code, collect, refused
from tests.launch.commands import saltern, wait_for

State, Status = schema.HealthState, schema.AbortStatus
INFERENCE = "openengine.v1.Inference"


@pytest.fixture(scope="module")
def node(fleet):
    events, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    return fleet.serve(
        "--kv-events-endpoint", events, "--kv-events-replay-endpoint", replay
    ).ready()


@pytest.fixture(scope="module")
def client(node):
    return Client(node.grpc)


def store(client, first, blocks=2, **kv):
    ids = list(range(first, first + 16 * blocks))
    client.generate(token_ids={"ids": [*ids, 0]}, stopping={"max_tokens": 1}, kv=kv)
    return ids


def until(stream, kind):
    """The batches up to the first that ends with an event of this kind."""
    found = [next(stream).batch]
    while not found[-1].events[-1].HasField(kind):
        found.append(next(stream).batch)
    return found


def test_the_server_describes_itself_as_http_and_python_do(client, node, tiny_model):
    server, facts = client("GetServerInfo"), node.http.get("/server_info").json()
    assert (server.schema_revision, server.minimum_client_revision) == (1, 1)
    assert server.schema_release == "768a93c7b44e40f28c692ad0b471a8f2"
    assert (server.engine_role, server.supported_models) == (schema.EngineRole.AGGREGATED, [NAME])
    assert server.capacity.total_kv_blocks == node.load()["total_kv_blocks"]
    assert server.capacity.max_running_requests == facts["max_num_seqs"]
    assert server.extra["system_fingerprint"] == facts["fingerprint"]
    assert server.kv_connector.HasField("enabled") and not server.kv_connector.enabled
    assert node.grpc.endswith(f":{facts['options']['grpc_port']}")
    with LLM(tiny_model, served_model_name=NAME, threads=1) as llm:
        found = llm.get_openengine_discovery()
    model = json_format.ParseDict(found["model"], schema.ModelInfo())
    assert model == client("GetModelInfo", model=NAME)
    assert found["server"]["capacity"]["kv_block_size"] == server.capacity.kv_block_size
    assert (found["server"]["engine_name"], found["kv_event_sources"]) == ("saltern", [])
    with refused(Code.NOT_FOUND, NAME):
        client("GetModelInfo", model="other")
    with refused(Code.INVALID_ARGUMENT, "model is required"):
        client("GetModelInfo")
    with refused(Code.INVALID_ARGUMENT, "65536"):
        client("GetModelInfo", model="x" * 65536)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_gives_the_services_and_their_schema(client, version):
    ask = reflection_pb2.ServerReflectionRequest
    call = client.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ask.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    listed, found = call(iter([ask(list_services=""), ask(file_containing_symbol=INFERENCE)]))
    names = {service.name for service in listed.list_services_response.service}
    assert names >= {INFERENCE, "openengine.v1.Control", "grpc.health.v1.Health"}
    files = found.file_descriptor_response.file_descriptor_proto
    packages = [descriptor_pb2.FileDescriptorProto.FromString(each).package for each in files]
    assert packages == ["openengine.v1", "google.protobuf"]


def test_load_follows_a_request_and_leaving_frees_it(client):
    stream = client("Generate", **ENDLESS)
    next(stream)
    load = wait_for(
        lambda: (now := client("GetLoad", include_per_rank=True)).used_kv_blocks and now
    )
    (rank,) = load.ranks
    assert (load.running_requests, rank.running_requests) == (1, 1)
    assert load.instance_id == client("GetServerInfo").instance_id
    stream.cancel()
    wait_for(client.is_idle)
    assert not client("GetLoad").ranks


def test_abort_tells_an_open_a_finished_and_an_unknown_id_apart(client):
    stream, other = (client.accepted(request_id=name, **ENDLESS) for name in ("one", "two"))
    with refused(Code.ALREADY_EXISTS, "request_id"):
        client.generate(request_id="one", prompt="Again")
    assert client("Abort", request_id="one").status == Status.ABORTED
    reasons = [each.reason for each in collect(stream).events("finished")]
    assert len(reasons) == 128 and schema.FinishReason.CANCELLED in reasons
    assert client("Abort", request_id="one").status == Status.ALREADY_FINISHED
    assert len(client.generate(request_id="one", prompt="Again").ids()) == 16
    assert client("GetLoad").running_requests == 1
    with refused(Code.NOT_FOUND):
        client("Abort", request_id="three")
    with refused(Code.NOT_FOUND):
        client("Abort", kv_session={"session_id": "three"})
    with refused(Code.INVALID_ARGUMENT):
        client("Abort")
    assert client("Abort", all_requests={}).status == Status.ABORTED
    assert collect(other).last.finished.reason == schema.FinishReason.CANCELLED
    wait_for(client.is_idle)


def test_health_checks_and_probes(client):
    def failed(**fields):
        answer = client("Health", **fields)
        names = [check.name for check in answer.checks if check.state != State.READY]
        assert answer.state == (State.NOT_READY if names else State.READY)
        return names

    assert client("Health", include_inference_probe=True).checks[-1].name == "inference_probe"
    assert failed(include_inference_probe=True, model=NAME, role=schema.EngineRole.AGGREGATED) == []
    assert failed(role=99) == []
    assert failed(role=schema.EngineRole.PREFILL) == ["role"]
    assert failed(model="other", include_inference_probe=True) == ["model", "inference_probe"]
    with refused(Code.NOT_FOUND):
        client.serving("other")


def test_a_sleeping_engine_is_alive_and_does_not_serve(client, node):
    request = health_pb2.HealthCheckRequest(service=INFERENCE)
    watch = health_pb2_grpc.HealthStub(client.channel).Watch(request, timeout=90)
    states = health_pb2.HealthCheckResponse
    assert next(watch).status == states.SERVING
    node.http.post("/sleep").raise_for_status()
    assert next(watch).status == states.NOT_SERVING
    assert client.serving() and client("Health").state == State.NOT_READY
    with refused(Code.UNAVAILABLE, "asleep"):
        client.generate(prompt="Hello")
    node.http.post("/wakeup").raise_for_status()
    assert next(watch).status == states.SERVING
    watch.cancel()


def test_events_carry_the_salt_and_can_be_replayed(client, node):
    node.http.post("/reset_prefix_cache").raise_for_status()
    old = store(client, 100, cache_salt="sél")
    stream = client("SubscribeKvEvents", include_snapshot=True, data_parallel_ranks=[0])
    (snapshot,) = until(stream, "block_stored")
    cleared, salted = snapshot.events[0], snapshot.events[1].block_stored
    assert cleared.HasField("all_blocks_cleared")
    assert (salted.token_ids, salted.block_size) == (old, 16)
    assert [each.values for each in salted.extra_keys] == [["sél"], []]
    assert not salted.HasField("parent_block_hash")

    store(client, 100, blocks=3, cache_salt="sél")
    live = until(stream, "block_stored")
    assert live[-1].events[0].block_stored.parent_block_hash == salted.block_hashes[1]
    store(client, 100)
    live += until(stream, "block_stored")
    assert [each.values for each in live[-1].events[0].block_stored.extra_keys] == [[], []]
    node.http.post("/kv_cache/evict", json={"cache_salt": "sél"}).raise_for_status()
    live += until(stream, "block_removed")
    assert salted.block_hashes[1] in live[-1].events[0].block_removed.block_hashes
    first = snapshot.sequence_number + 1
    assert [each.sequence_number for each in live] == list(range(first, first + len(live)))
    assert all(each.timestamp_unix_nanos for each in live)

    replay = client("SubscribeKvEvents", start_sequence_number=first)
    assert [each.events for each in until(replay, "block_removed")] == [b.events for b in live]
    assert next(client("SubscribeKvEvents")).batch.sequence_number == 0
    unknown = next(client("SubscribeKvEvents", start_sequence_number=2**64 - 1)).batch
    assert unknown.events[0].HasField("all_blocks_cleared")
    with refused(Code.INVALID_ARGUMENT, "rank 0"):
        next(client("SubscribeKvEvents", data_parallel_ranks=[1]))


def test_a_large_snapshot_fits_a_clients_default_limit():
    tokens = (40000).to_bytes(4, "little") * 16 * 256
    chains = [Stored(Namespace(), None, tuple(range(256)), tokens, MEMORY)] * 300
    events = [KvEvent(1, at, each) for at, each in enumerate([Created((1,)), *chains], 700)]
    sent = batches(EventPage(events, Cursor(1, 1000), True))
    found = [schema.SubscribeKvEventsResponse.FromString(data).batch for data in sent]
    assert sum(map(len, sent)) > 2**22 and max(map(len, sent)) < 2 * BATCH_BYTES
    assert [each.sequence_number for each in found] == list(range(1001 - len(found), 1001))
    assert sum(len(each.events) for each in found) == 301


def test_each_event_source_can_be_dialled(client, node):
    native, published = client("GetKvEventSources").sources
    assert (native.transport, native.encoding) == ("grpc", "protobuf")
    assert f"{native.endpoint_addr.host}:{native.endpoint_addr.port}" == node.grpc
    assert (published.transport, published.encoding) == ("zmq", "msgpack")
    address = Endpoint.join(published.endpoint_addr.host, published.endpoint_addr.port)
    with zmq.Context() as zeromq, zeromq.socket(zmq.SUB) as live, zeromq.socket(zmq.DEALER) as old:
        live.subscribe(published.topic)
        live.connect(address)
        wait_for(lambda: store(client, 500, cache_salt=os.urandom(8).hex()) and live.poll(200))
        old.connect(published.replay_endpoint)
        old.send_multipart([b"", bytes(8)])
        assert old.poll(60_000)
    assert not client("GetKvEventSources", data_parallel_ranks=[1]).sources


def test_a_wildcard_is_never_advertised(client):
    (source,) = discovery.event_sources(read_info(client("GetServerInfo")), "tcp://0.0.0.0:1")[:1]
    assert source["endpoint_addr"]["host"] == socket.gethostname()


def test_another_server_cannot_take_the_port(node, tiny_model):
    port = node.grpc.rpartition(":")[2]
    second = saltern("serve", tiny_model, "--port", 0, "--grpc-port", port)
    assert second.returncode == 1 and "Choose another --grpc-port" in second.stderr


def test_a_stream_and_a_subscription_outlive_the_engine(client, node):
    request = ENDLESS | {
        "sampling": {"num_sequences": 2, "seed": 3},
        "stopping": {"max_tokens": 200},
    }
    expected = client.generate(**request)
    events = client.accepted("SubscribeKvEvents", include_snapshot=True)
    before = next(events).batch.sequence_number
    pid = node.http.get("/server_info").json()["engine_pid"]
    stream = client.accepted(**request)
    os.kill(pid, signal.SIGKILL)
    result = collect(stream)
    assert [result.ids(index) for index in (0, 1)] == [expected.ids(index) for index in (0, 1)]
    while not (batch := next(events).batch).events[0].HasField("all_blocks_cleared"):
        pass
    assert batch.sequence_number > before
    events.cancel()


def test_draining_finishes_open_calls_and_refuses_new_ones(client, node):
    events = client.accepted("SubscribeKvEvents", include_snapshot=True)
    kept, cut = (client.accepted(request_id=name, **ENDLESS) for name in ("kept", "cut"))
    node.process.terminate()
    wait_for(lambda: not client.serving())
    with refused(Code.UNAVAILABLE, "shutting down"):
        client.generate(prompt="Late")
    assert list(events)[-1].error.retryable
    assert client("Abort", request_id="kept").status == Status.ABORTED
    assert collect(kept).last.HasField("finished")
    node.process.send_signal(signal.SIGINT)  # which waits no longer
    error = collect(cut).last.error
    assert (error.code, error.retryable) == (schema.ErrorCode.INTERNAL, True)
    assert node.process.wait(60) == 0
