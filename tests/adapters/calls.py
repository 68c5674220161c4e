"""`http` is an httpx client of a server."""

import json

from tests.http.managing import PROBE, ok
from tests.http.serving import COMPLETIONS, JSON


def load(http, name, path, **fields):
    body = json.dumps({"lora_name": name, "lora_path": str(path), **fields})
    return http.post("/v1/load_lora_adapter", content=body, headers=JSON)


def unload(http, name):
    return http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def listed(http) -> list[str]:
    return [card["id"] for card in ok(http.get("/v1/models")).json()["data"][1:]]


def cached_tokens(http, **fields) -> int:
    usage = ok(http.post(COMPLETIONS, json=PROBE | fields)).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]
