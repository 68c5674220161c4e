"""The order in which requests run, such that those with a common prefix are neighbours."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from saltern.contracts.limits import MAX_PRIORITY, MIN_PRIORITY

# In the order in which they reach a prompt.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")
_LEAST_PIECE_BYTES = 32
_GROWTH = 16  # a piece is this part of all before it, so 64 MiB make a key of under 1 KiB


def sort_key(route: str, body: Mapping[str, Any], adapter: str | None) -> bytes:
    """A checksum for each piece of the prompt, so keys begin alike for as long as prompts do.

    It needs no tokenizer. A collision costs only a little reuse.
    """
    priority = body.get("priority")
    if not (type(priority) is int and MIN_PRIORITY <= priority <= MAX_PRIORITY):
        priority = 0
    namespace = [adapter, body.get("cache_salt"), route, body.get("chat_template_kwargs")]
    key = (priority - MIN_PRIORITY).to_bytes(8) + _checksum(json.dumps(namespace).encode())
    parts = [body[name] for name in _PROMPT_FIELDS if body.get(name)]
    prompt = json.dumps(parts, sort_keys=True, ensure_ascii=False).encode(errors="replace")
    start = 0
    while (end := start + max(_LEAST_PIECE_BYTES, start // _GROWTH)) <= len(prompt):
        key += _checksum(prompt[start:end])
        start = end
    return key


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
