"""The cache's events and its control, as an outside manager meets them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.rig import make_prompt
from tests.http.serving import CHAT, COMPLETIONS, CONTEXT, NAME, refusal, serve
from tests.kv_readers import Mirror, by_namespace, streaming

EVENTS, EVICT, RESET = "/kv_cache_events", "/kv_cache/evict", "/reset_prefix_cache"
TRUNCATE, TOKENS = "/_control/kv_cache/truncate", "/_control/kv_cache/truncate_tokens"
EXAMPLE = Path(__file__).parents[2] / "examples" / "cache_manager.py"
PROMPT = list(make_prompt(65))
BRANCH = PROMPT[:32] + list(make_prompt(33, seed=1))
TALK = [
    {"role": "user", "content": "one " * 30},
    {"role": "assistant", "content": "two " * 30},
    {"role": "user", "content": "three " * 50},
]
WIDE_SALT = "🦩" * 1024  # makes each block's JSON large


@pytest.fixture(autouse=True)
def empty_cache(server):
    assert server.http.post(RESET).json()["success"] is True


def send(server, prompt, salt=None):
    reply = server.reply(COMPLETIONS, prompt=prompt, cache_salt=salt, max_tokens=1)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def usage(server):
    return by_namespace(server.http.get("/kv_cache/usage").json()["namespaces"])


def flood(server):
    """More JSON than the server holds for a reader, in a small cache."""
    for seed in range(24):
        server.reply(EVICT, cache_salt=WIDE_SALT)
        send(server, list(make_prompt(250, seed)), WIDE_SALT)


def test_events_tell_salts_apart_put_parents_first_and_announce_a_reset_once(server):
    server.http.post(EVENTS)
    with streaming(server.port) as stream:
        assert stream.next()["data"]["type"] == "created"
        for salt in ("a", "b\n\ndata: é"):
            send(server, PROMPT, salt), send(server, BRANCH, salt)
        assert usage(server) == {(None, "a"): 6, (None, "b\n\ndata: é"): 6}
        events = stream.until(usage(server))
        assert server.reply(RESET) == {"success": True, "blocks": 12}
        send(server, PROMPT)
        events += stream.until({(None, None): 4})

    assert [event["data"]["type"] for event in events] == [*["stored"] * 4, "created", "stored"]
    assert [event["event_id"] - events[0]["event_id"] for event in events] == list(range(6))
    assert server.http.post(EVENTS).json() == events
    assert server.http.post(EVENTS).json() == []
    assert events[0].keys() == {"event_id", "epoch", "window_size", "data"}
    assert events[0]["window_size"] == CONTEXT
    total = server.http.get("/load").json()["total_kv_blocks"]
    assert events[4]["data"] == {"type": "created", "num_blocks_per_cache_level": [total]}
    first, second, *_ = events[0]["data"]["blocks"]
    assert events[1]["data"]["parent_hash"] == second["block_hash"]
    assert first == {
        "type": "stored_block",
        "block_hash": first["block_hash"],
        "tokens": [
            {"type": "unique_token", "token_id": token, "token_extra_id": 0}
            for token in PROMPT[:16]
        ],
        "cache_level": 0,
        "priority": 35,
        "cache_salt": "a",
        "tenant": None,
    }


def test_a_stream_resumes_after_a_known_id_and_else_starts_with_a_snapshot(server):
    send(server, PROMPT, "a"), send(server, BRANCH, "a")
    with streaming(server.port) as first:
        first.until({(None, "a"): 6})
    *inside, last = first.ids
    assert inside == [None, None]
    send(server, PROMPT, "b")
    epoch, number = last.split("-")

    for known in (last, number):
        with streaming(server.port, known) as stream:
            assert [e["event_id"] for e in stream.until({(None, "b"): 4})] == [int(number) + 1]
    for unknown in (f"1-{number}", f"{epoch}-{int(number) + 99}", "9" * 5000, "-1", "é"):
        with streaming(server.port, unknown) as stream:
            assert stream.until(usage(server))[0]["data"]["type"] == "created"


def test_a_reader_that_falls_behind_starts_afresh(server, monkeypatch):
    monkeypatch.setattr("saltern.engine.kv.event_log.BUFFER_BYTES", 8000)
    monkeypatch.setattr("saltern.frontends.http.wire.streams._MOST_PENDING_BYTES", 2**16)
    server.http.post(EVENTS)
    with streaming(server.port) as stream:
        flood(server)
        send(server, PROMPT, "last")
        stream.until(usage(server))

    assert stream.mirror.clearings > 1
    taken = Mirror().read_json(*server.http.post(EVENTS).json())
    assert (taken.clearings, taken.blocks) == (1, stream.mirror.blocks)


def test_a_stream_is_kept_alive_until_the_server_drains(tiny_served):
    drains = []
    with (
        serve(tiny_served, keep_alive_s=0.1, draining=lambda: bool(drains)) as server,
        streaming(server.port) as stream,
    ):
        stream.next()
        assert stream.message() == {"": "keep-alive"}
        drains.append(True)
        *_, error, done, _ = stream.response.read().split(b"\n\n")
        assert (json.loads(error[6:])["code"], done) == (503, b"data: [DONE]")
        refusal(server.http.get("/kv_cache_events/stream"), 503)


def test_a_stream_ends_when_its_web_server_stops(tiny_served):
    own = serve(tiny_served)
    with streaming(own.__enter__().port) as stream:
        own.__exit__(None, None, None)
        assert stream.response.read().endswith(b"data: [DONE]\n\n")


def test_evict_drops_one_namespace_and_never_one_that_was_not_meant(server):
    for salt in ("a", "b", None):
        send(server, PROMPT, salt)

    assert "secret" not in refusal(server.post(EVICT, salt="secret"), param="salt")
    refusal(server.post(EVICT, cache_salt="a", tennant="x"), param="tennant")
    refusal(server.post(f"{EVICT}?cache_salt=a"), param="cache_salt")
    for bad in ("", 7, "x" * 1025, "\ud83d"):
        refusal(server.post(EVICT, cache_salt=bad), param="cache_salt")
    refusal(server.post(EVICT, tenant=""), param="tenant")
    refusal(server.http.post(EVICT))
    assert server.reply(EVICT, cache_salt="a", tenant="other")["blocks"] == 0
    assert len(usage(server)) == 3

    row = {"tenant": None, "cache_salt": "a", "blocks": 4}
    assert server.reply(EVICT, **row) == row
    assert server.reply(EVICT, cache_salt=None)["blocks"] == 4
    assert [send(server, PROMPT, salt) for salt in ("a", "b", None)] == [0, 64, 0]


def test_reset_takes_the_switches_of_vllm_and_no_others(server):
    send(server, PROMPT)

    refusal(server.post(f"{RESET}?cache_salt=a"), param="cache_salt")
    refusal(server.post(f"{RESET}?reset_external=maybe"), param="reset_external")
    assert server.reply(f"{RESET}?reset_running_requests=True&reset_external=0")["blocks"] == 4
    assert usage(server) == {}


@pytest.mark.parametrize("name", ["tenant", "cache_salt"])
def test_a_namespace_named_where_it_would_not_count_is_refused_and_nothing_is_dropped(server, name):
    send(server, PROMPT)

    refusal(server.post(RESET, **{name: "a"}), param=name)
    refusal(server.post(f"{TRUNCATE}?{name}=a", messages=TALK), param=name)
    cut = {"prefixes": [PROMPT], "num_tokens_to_keep": [0]}
    refusal(server.post(f"{TOKENS}?{name}=a", **cut), param=name)
    refusal(server.http.get(f"/kv_cache/usage?{name}=a"), param=name)
    assert server.http.post(RESET).json()["blocks"] == 4


@pytest.mark.parametrize("path", [TRUNCATE, "/_resource_governor/truncate"])
def test_truncate_keeps_what_the_retained_messages_can_reuse(server, path):
    def kept(retained, salt="a"):
        server.reply(CHAT, messages=TALK, cache_salt="a", max_tokens=1)
        body = {"messages": TALK, "messages_to_retain": retained, "action": "truncate"}
        response = server.post(path, model=NAME, cache_salt=salt, **body)
        assert (response.status_code, response.content) == (200, b"")
        return usage(server).get((None, "a"), 0)

    def blocks(messages):
        return server.reply("/tokenize", messages=messages)["count"] // 16

    assert kept([], salt="other") == kept(TALK) == blocks(TALK)
    assert kept(TALK[:2]) == blocks(TALK[:2]) > kept(TALK[:1]) == blocks(TALK[:1]) > 0
    assert kept([{"role": "system", "content": "Be brief."}, *TALK]) == 0
    assert kept([]) == 0


def test_truncate_tokens_cuts_each_prefix(server):
    send(server, PROMPT, "a"), send(server, BRANCH, "a")

    body = {"prefixes": [PROMPT * 9, BRANCH], "num_tokens_to_keep": [63, 32], "cache_salt": "a"}
    assert server.post(TOKENS, **body).content == b""
    assert [send(server, prompt, "a") for prompt in (PROMPT, BRANCH)] == [48, 32]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (TOKENS, {"prefixes": [[5]], "num_tokens_to_keep": []}, "num_tokens_to_keep"),
        (TOKENS, {"prefixes": [PROMPT, [5]], "num_tokens_to_keep": [0, 2]}, "num_tokens_to_keep"),
        (TOKENS, {"prefixes": [[5]], "num_tokens_to_keep": [-1]}, "num_tokens_to_keep"),
        (TOKENS, {"prefixes": [[2**70]], "num_tokens_to_keep": [0]}, "prefixes"),
        (TOKENS, {"prefixes": [5], "num_tokens_to_keep": [0]}, "prefixes"),
        (TOKENS, {"prefixes": [[]] * 2049, "num_tokens_to_keep": [0] * 2049}, "prefixes"),
        (TRUNCATE, {}, "messages"),
        (TRUNCATE, {"messages": TALK, "messages_to_retain": [{}]}, "messages_to_retain"),
        (TRUNCATE, {"messages": TALK, "chat_template": "x"}, "chat_template"),
        (TRUNCATE, {"messages": TALK, "model": "other"}, "model"),
    ],
)
def test_a_bad_truncation_names_its_field_and_drops_nothing(server, path, body, param):
    send(server, PROMPT)

    refusal(server.post(path, **body), 404 if param == "model" else 400, param)
    assert usage(server) == {(None, None): 4}


def test_the_example_shows_each_salt_and_evicts_one(server, tiny_served):
    send(server, PROMPT, "\x1b[2J"), send(server, PROMPT[:33], "b")

    with serve(tiny_served, admin_key="key") as guarded:
        url = f"http://127.0.0.1:{guarded.port}"
        command = [sys.executable, "-I", "-S", EXAMPLE, url, "--admin-key", "key", "--evict", "b"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)

    kept = '       4  tenant null, salt "\\u001b[2J"'
    assert done.stdout.splitlines() == [
        *("6 blocks cached", kept, '       2  tenant null, salt "b"'),
        'Evicted 2 blocks of tenant null, salt "b"',
        *("4 blocks cached", kept),
    ]
    assert usage(server) == {(None, "\x1b[2J"): 4}
