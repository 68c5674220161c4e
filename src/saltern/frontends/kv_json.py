"""KV events in TensorRT-LLM's JSON, with a `tenant` on each block and an `epoch` on each event."""

from msgspec import Struct

from saltern.contracts.client import EngineInfo
from saltern.contracts.kv_events import Change, Created, KvEvent, Removed, Stored, Updated, mm_keys

_PRIORITY = 35  # TensorRT-LLM's default for retention, and here every block's


class _Token(Struct, tag="unique_token", gc=False):
    token_id: int
    token_extra_id: int = 0


class _Block(Struct, tag="stored_block", gc=False, omit_defaults=True):
    block_hash: int
    tokens: list[_Token]
    cache_level: int
    priority: int
    cache_salt: str | None
    tenant: str | None
    mm_keys: list[dict[str, object]] | None = None
    lora_id: int | None = None
    lora_name: str | None = None
    lora_digest: str | None = None


def event_json(event: KvEvent, info: EngineInfo) -> dict[str, object]:
    """For msgspec to encode, or to turn into plain values."""
    return {
        "event_id": event.event_id,
        "epoch": event.epoch,
        "window_size": info.max_model_len,
        "data": _data(event.data, info.block_size),
    }


def _data(change: Change, block_size: int) -> dict[str, object]:
    match change:
        case Created():
            return {"type": "created", "num_blocks_per_cache_level": list(change.blocks_per_level)}
        case Stored():
            blocks = _blocks(change, block_size)
            return {"type": "stored", "parent_hash": change.parent_hash, "blocks": blocks}
        case Removed():
            return {"type": "removed", "block_hashes": list(change.hashes)}
        case Updated():
            return {
                "type": "updated",
                "block_hash": change.hashes[0],
                "cache_level": _diff(change.old_level, change.level),
                "priority": _diff(_PRIORITY, _PRIORITY),
            }


def _blocks(chain: Stored, size: int) -> list[_Block]:
    tokens, owner = list(map(_Token, chain.tokens)), chain.namespace
    blocks = [
        _Block(each, tokens[at : at + size], chain.level, _PRIORITY, owner.cache_salt, owner.tenant)
        for each, at in zip(chain.hashes, range(0, len(tokens), size), strict=True)
    ]
    adapter = chain.adapter
    for block, extras in zip(blocks, chain.extras, strict=False):
        block.mm_keys = mm_keys(extras) or None
        if adapter is not None:
            block.lora_id, block.lora_name = adapter.id, adapter.name
            block.lora_digest = adapter.digest
    return blocks


def _diff(old: int, new: int) -> dict[str, object]:
    return {"type": "event_diff", "old_value": old, "new_value": new}
