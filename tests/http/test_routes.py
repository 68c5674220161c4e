"""Which routes exist, in our app and in someone else's, and what the small ones say."""

import dataclasses
import os
from pathlib import Path

import openai
import pytest
from fastapi import Depends, FastAPI, HTTPException, Request

import saltern
from saltern import LLM
from saltern.frontends.http import ServerContext, create_openai_router
from tests.http.serving import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    HELLO,
    NAME,
    refusal,
    run_app,
    serve,
    whole,
)

MANIFEST = {
    ("GET", "/", "status"),
    ("GET", "/anthropic/v1/models", "anthropic"),
    ("GET", "/distserve/engine_info", "distserve"),
    ("GET", "/health", "status"),
    ("GET", "/health_generate", "status"),
    ("GET", "/is_sleeping", "management"),
    ("GET", "/kv_cache/usage", "cache"),
    ("GET", "/kv_cache_events/stream", "cache"),
    ("GET", "/load", "status"),
    ("GET", "/metrics", "status"),
    ("GET", "/openapi.json", "status"),
    ("GET", "/server_info", "management"),
    ("GET", "/terminate", "management"),
    ("GET", "/v1/models", "models"),
    ("GET", "/v1/models/{id}", "models"),
    ("GET", "/version", "status"),
    ("POST", "/_control/kv_cache/truncate", "cache"),
    ("POST", "/_control/kv_cache/truncate_tokens", "cache"),
    ("POST", "/_resource_governor/truncate", "cache"),
    ("POST", "/abort_request", "management"),
    ("POST", "/detokenize", "tokens"),
    ("POST", "/distserve/free_cache", "distserve"),
    ("POST", "/distserve/p2p_connect", "distserve"),
    ("POST", "/distserve/p2p_drop_connect", "distserve"),
    ("POST", "/distserve/p2p_initialize", "distserve"),
    ("POST", "/generate", "generate"),
    ("POST", "/get_ppl", "tokens"),
    ("POST", "/kv_cache/evict", "cache"),
    ("POST", "/kv_cache_events", "cache"),
    ("POST", "/pooling", "pooling"),
    ("POST", "/rerank", "pooling"),
    ("POST", "/reset_prefix_cache", "cache"),
    ("POST", "/score", "pooling"),
    ("POST", "/sleep", "management"),
    ("POST", "/terminate", "management"),
    ("POST", "/tokenize", "tokens"),
    ("POST", "/update_weights", "management"),
    ("POST", "/v1/load_lora_adapter", "management"),
    ("POST", "/v1/unload_lora_adapter", "management"),
    ("POST", "/v1/audio/transcriptions", "audio"),
    ("POST", "/v1/audio/translations", "audio"),
    ("POST", "/v1/chat/completions", "chat"),
    ("POST", "/v1/completions", "completions"),
    ("POST", "/v1/embeddings", "pooling"),
    ("POST", "/v1/encode", "tokens"),
    ("POST", "/v1/messages", "anthropic"),
    ("POST", "/v1/messages/count_tokens", "anthropic"),
    ("POST", "/v1/rerank", "pooling"),
    ("POST", "/v1/responses", "responses"),
    ("POST", "/v1/score", "pooling"),
    ("POST", "/v2/rerank", "pooling"),
    ("POST", "/wake_up", "management"),
    ("POST", "/wakeup", "management"),
}


def test_route_manifest(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    found = {
        (method.upper(), path, *operation["tags"])
        for path, operations in paths.items()
        for method, operation in operations.items()
    }
    assert found == MANIFEST


def test_openapi_describes_the_bodies(server):
    document = server.http.get("/openapi.json")
    body = document.json()["paths"][CHAT]["post"]["requestBody"]
    schema = body["content"]["application/json"]["schema"]
    assert schema["required"] == ["messages"]
    assert schema["properties"]["top_logprobs"]["maximum"] == 20
    assert "include_usage" in schema["properties"]["stream_options"]["anyOf"][0]["properties"]
    assert '"$ref"' not in document.text
    assert '"422"' not in document.text


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/v1/nothing", "/health/", "/%ff%00"])
def test_unknown_paths_are_404(server, path):
    assert "no route" in refusal(server.http.get(path), 404)


def test_wrong_method_is_405(server):
    response = server.http.get(CHAT)
    assert "POST" in refusal(response, 405)
    assert response.headers["allow"] == "POST"


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == [NAME]
    assert server.openai.models.retrieve(NAME).max_model_len == CONTEXT
    assert server.http.get(f"/v1/models/{NAME}").json()["id"] == NAME
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.openai.models.retrieve("acme/large")


def test_status_routes(server):
    assert server.http.get("/health").json()["status"] == "healthy"
    assert server.http.get("/version").json() == {"version": saltern.__version__}
    assert server.http.get("/load").json().keys() == {
        "running_requests",
        "queued_requests",
        "used_kv_blocks",
        "cached_kv_blocks",
        "total_kv_blocks",
        "kv_block_size",
        "kv_sessions",
    }


def test_server_info(tiny_served):
    with serve(tiny_served, admin_key="hush", options={"port": 1, "model": Path("/a")}) as server:
        response = server.http.get("/server_info", headers={"x-api-key": "hush"})
    info = response.json()
    assert info["options"] == {"port": 1, "model": "/a"}
    assert (info["engine_pid"], info["frontend_pids"]) == (os.getpid(), [os.getpid()])
    assert info["engine_restarts"] == 0
    assert info["backend"] == tiny_served.info.backend
    assert info["cpu_tier"] == tiny_served.info.cpu_tier
    assert "hush" not in response.text


def test_tokenize_and_back(server):
    text = "A 🦩 wades.<|im_end|>"
    reply = server.reply("/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert (reply["token_strs"][-1], reply["max_model_len"]) == ("<|im_end|>", CONTEXT)
    assert server.reply("/detokenize", tokens=reply["tokens"]) == {"prompt": text}


def test_tokenize_counts_text_of_any_length(server):
    assert server.tokens("") == []
    assert len(server.tokens(" word" * 40 * CONTEXT)) == 40 * CONTEXT


def test_tokenize_gives_the_prompt_that_chat_uses(server):
    chat = server.reply(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)
    assert server.reply("/tokenize", messages=HELLO)["tokens"] == chat["prompt_token_ids"]


def test_two_servers_in_one_process(tiny_served, tiny_model):
    with (
        LLM(tiny_model, served_model_name="other", max_model_len=64, threads=1) as other,
        serve(tiny_served) as first,
        serve(other.served, api_key="second") as second,
    ):
        refusal(second.post(COMPLETIONS, prompt="Hi"), 401)
        second.http.headers["x-api-key"] = "second"
        assert first.reply(COMPLETIONS, prompt="Hi")["model"] == NAME
        assert second.reply(COMPLETIONS, prompt="Hi")["model"] == "other"
        refusal(second.post(COMPLETIONS, prompt="Hi", model=NAME), 404, "model")
        other.shutdown()
        assert second.http.get("/health").status_code == 503
        assert first.http.get("/health").status_code == 200


def test_router_keeps_its_rules_in_a_users_app(tiny_served):
    async def no_robots(request: Request):
        if "x-robot" in request.headers:
            raise HTTPException(418)

    app = FastAPI()
    app.get("/mine")(lambda: "mine")
    for name in ("a", "b"):
        model = dataclasses.replace(tiny_served, name=name)
        router = create_openai_router(ServerContext(model=model, api_key=name))
        app.include_router(router, prefix=f"/{name}", dependencies=[Depends(no_robots)])

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    with run_app(app) as server:
        assert server.http.get("/mine").json() == "mine"
        assert f"/b{CHAT}" in server.http.get("/openapi.json").json()["paths"]
        server.http.headers["x-api-key"] = "a"
        assert whole(server.reply(f"/a{CHAT}", messages=HELLO, max_tokens=2))
        assert server.chunks(f"/a{CHAT}", messages=HELLO, max_tokens=2)[0]["model"] == "a"
        refusal(server.post(f"/b{CHAT}", messages=HELLO), 401)
        refusal(server.post(f"/a{CHAT}", messages=HELLO, n="two"), 400, "n")
        refusal(server.http.get(f"/a{CHAT}"), 405)
        refusal(server.http.get("/a/server_info"), 403)
        assert server.http.get("/a/load", headers={"x-robot": "1"}).status_code == 418
        headers = f"x-api-key: a\r\nContent-Length: {1 << 30}"
        with server.open(f"/a{CHAT}", b"", headers) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
