"""Frames and messages: any damage is a named error, and costs only the connection it came on."""

import asyncio
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.request import Delivered, Delta, PromptReport, Resume, TokenScore
from saltern.contracts.state.board import Board
from saltern.transport.resuming import ResumingEngine
from saltern.transport.unix import frames, messages
from saltern.transport.unix.client import SocketEngine
from saltern.transport.unix.frames import MAX_FRAME_BYTES, FrameReader, ProtocolError, pack_frame
from saltern.transport.unix.messages import Abort, Failure, Hello, Submit, Update
from tests.damage import allocating_under, damaged, seeded
from tests.engine.rig import Answer, make_request
from tests.transport.hosting import (
    DEADLINE_S,
    collect,
    collect_all,
    make_info,
    run,
    until,
    wait_for,
)

SCORE = TokenScore(5, -0.25, 1, ((5, -0.25), (9, -3.5)))
DELTA = Delta(choice=1, tokens=(5,), text=b"\xf0", scores=(SCORE,), prompt=PromptReport(16))
REQUEST = replace(
    make_request(6, n=2, logit_bias=((3, 1.5),), stop=("é",), salt="salt"),
    resume=Resume(choices=(Delivered((4, 5)), Delivered()), prompt_reported=True),
    key=1,
    created_s=1.0,
)
FROM_CLIENT = messages.RequestWriter().pack(0, REQUEST) + messages.pack(Abort(0))
FROM_ENGINE = messages.pack(Hello(make_info())) + messages.pack_update(
    [(0, None), (0, DELTA), (1, Failure("overloaded", "Full.", retry_after_s=3))]
)


def header(version=frames.VERSION, size_bytes=0):
    return b"sa" + struct.pack("<HI", version, size_bytes)


def dial(site):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(DEADLINE_S)
    connection.connect(str(site.path))
    return connection


def read_to_the_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            data += chunk
    return [messages.decode_from_engine(payload) for payload in FrameReader().feed(data)]


@seeded(100)
@given(st.lists(st.binary(max_size=40), max_size=6), st.lists(st.integers(0, 300)))
def test_frames_survive_any_split(payloads, cuts):
    data, reader = b"".join(map(pack_frame, payloads)), FrameReader()
    cuts = [0, *sorted(cuts), None]

    pieces = [data[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]

    assert [payload for piece in pieces for payload in reader.feed(piece)] == payloads


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GET / HTTP/1.1\r\n", "must begin with"),
        (header(version=99), f"version 99 .* version {frames.VERSION}"),
        (header(size_bytes=MAX_FRAME_BYTES + 1), "the limit is 268,435,456"),
        (header(), "not hold a valid message"),
        (pack_frame(b"\x91\x63"), "not hold a valid message"),
        (pack_frame(b"\x94\x01\x00" + b"\x91" * 100_000), "not hold a valid message"),
    ],
    ids=["http", "version", "huge", "empty", "unknown", "deep"],
)
def test_a_bad_frame_is_named(data, message):
    with pytest.raises(ProtocolError, match=message):
        messages.decode_from_client(*FrameReader().feed(data))


def test_a_claimed_length_allocates_nothing():
    with allocating_under(2**16):
        assert FrameReader().feed(header(size_bytes=MAX_FRAME_BYTES) + b"a little") == []


@seeded(600)
@given(damaged(FROM_CLIENT))
def test_damage_on_the_way_to_the_engine_is_named_or_gives_a_typed_request(data):
    with allocating_under(2**20), suppress(ProtocolError, InvalidRequest):
        for payload in FrameReader().feed(data):
            if isinstance(message := messages.decode_from_client(payload), Submit):
                request = messages.RequestReader().unpack(message)
                assert all(type(token) is int for token in request.prompt)


@seeded(600)
@given(damaged(FROM_ENGINE))
def test_damage_on_the_way_back_is_named_or_gives_typed_news(data):
    with allocating_under(2**20), suppress(ProtocolError):
        for payload in FrameReader().feed(data):
            if isinstance(message := messages.decode_from_engine(payload), Update):
                assert all(isinstance(news, Delta | Failure | None) for _, news in message.items)


def test_no_damaged_request_harms_a_live_engine(site, alone, caplog):
    submit = messages.RequestWriter().pack(0, REQUEST)

    @seeded(300)
    @given(damaged(submit, start=8))
    def send(data):
        with dial(site) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert isinstance(read_to_the_end(connection)[0], Hello)

    send()

    client = SocketEngine(site.path, site.board)
    assert run(collect(client, make_request(5))).exact() == alone(make_request(5)).exact()
    run(until(client, running=0, queued=0, blocks=0))
    assert site.deaths == 0
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize(
    ("data", "reason"),
    [(header(version=99), "version 99"), (FROM_CLIENT, "Stream 0 is not new")],
    ids=["version", "stream"],
)
def test_a_client_that_breaks_the_protocol_is_told_and_its_work_is_freed(site, data, reason):
    with dial(site) as connection:
        connection.sendall(messages.RequestWriter().pack(0, make_request(5, n=64, max_tokens=500)))
        wait_for(lambda: site.board.load().running_requests)
        connection.sendall(data)
        wait_for(lambda: site.board.statistics().aborted_requests)

        assert reason in read_to_the_end(connection)[-1].reason


def test_an_engine_of_another_version_is_refused_and_not_tried_again(site):
    path = site.path.with_name("newer.sock")
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:

        def greet():
            with listener.accept()[0] as connection:
                connection.sendall(header(version=99))

        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(ProtocolError, match="version 99"):
            run(collect(ResumingEngine(path, Board()), make_request(5)))


def test_a_client_waits_for_a_socket_that_is_not_there_yet(site):
    path = site.path.with_name("later.sock")

    async def main():
        asyncio.get_running_loop().call_later(0.05, path.symlink_to, site.path)
        return await collect(SocketEngine(path, site.board), make_request(5))

    assert len(run(main()).tokens()) == 8


def test_what_exceeds_a_frame_is_split_or_fails_alone(site, alone, monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAME_BYTES", 2000)
    requests = [
        make_request(5, n=16, logprobs=20),
        make_request(100, prompt_logprobs=20, max_tokens=400),
        make_request(5, stop=("a" * 1000,) * 3),
    ]
    client = ResumingEngine(site.path, site.board)

    split, answer, request = run(collect_all(client, requests))

    assert split.exact() == alone(requests[0]).exact()
    assert type(answer) is EngineError and "answer is too large" in str(answer)
    assert type(request) is InvalidRequest and "request is too large" in str(request)


def test_lists_that_many_prompts_share_travel_once():
    first = make_request(5, logit_bias=tuple((token, 1.0) for token in range(10_000)))
    writer, reader = messages.RequestWriter(), messages.RequestReader()

    sent = [writer.pack(number, replace(first, prompt=(number,))) for number in range(3)]

    received = [
        reader.unpack(messages.decode_from_client(payload))
        for payload in FrameReader().feed(b"".join(sent))
    ]
    assert received == [replace(first, prompt=(number,)) for number in range(3)]
    assert len(sent[0]) > 100_000 and len(sent[1]) < 1000


def test_a_frontend_that_stops_reading_is_cut_off_and_later_resumes(site, alone, monkeypatch):
    monkeypatch.setattr("saltern.transport.unix.peer.MAX_UNSENT_BYTES", 1000)
    wordy = make_request(5, n=16, max_tokens=120, logprobs=20)

    async def main():
        stream = ResumingEngine(site.path, site.board).generate(wordy)
        await anext(stream)
        wait_for(lambda: site.board.statistics().aborted_requests)
        return Answer([delta async for delta in stream])

    assert run(main()).exact() == alone(wordy).exact()
    assert site.deaths == 0


def test_no_descriptor_outlasts_the_requests_that_needed_it(site):
    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    client, before = ResumingEngine(site.path, site.board), descriptors()

    for _ in range(5):
        assert len(run(collect_all(client, [make_request(5)] * 3))[2].tokens()) == 8

    wait_for(lambda: descriptors() <= before)


@pytest.mark.parametrize(
    "command",
    [
        7,
        {"type": "Evict"},
        {"type": "Evict", "namespace": {"cache_salt": ""}},
        {"type": "ReadEvents", "after": [1]},
    ],
)
def test_a_command_of_the_wrong_shape_is_named(command):
    (payload,) = FrameReader().feed(messages.pack_call(0, command))

    with pytest.raises(InvalidRequest, match="malformed"):
        messages.unpack_call(messages.decode_from_client(payload))
