"""KV events in the form that Dynamo's publisher takes."""

from typing import Any

from saltern.contracts.block_extras import Extras
from saltern.contracts.kv_events import Change, Created, Removed, Stored


class Mirror:
    """Dynamo's publisher has no event that clears a cache, so each block is removed by name."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._held: dict[int, None] = {}  # parents first

    def tell(self, change: Change) -> dict[str, Any] | None:
        """None if there is no news: a block counts the same in memory and on disk."""
        match change:
            case Stored():
                hashes, parent = list(map(_signed, change.hashes)), change.parent_hash
                self._held.update(dict.fromkeys(hashes))
                return self._extra_fields(change) | {
                    "type": "stored",
                    "token_ids": change.tokens,
                    "num_block_tokens": [self._block_size] * len(hashes),
                    "block_hashes": hashes,
                    "parent_hash": None if parent is None else _signed(parent),
                    "cache_salt": change.namespace.cache_salt,
                }
            case Removed():
                return self._remove(list(map(_signed, change.hashes)))
            case Created() if self._held:
                return self._remove(list(reversed(self._held)))
        return None

    def _extra_fields(self, chain: Stored) -> dict[str, Any]:
        """Dynamo hashes both into its own keys, and knows an adapter only by its name."""
        fields: dict[str, Any] = {}
        if (adapter := chain.adapter) is not None:
            fields["lora_name"] = f"{adapter.name}@{adapter.digest}"
        if any(infos := list(map(self._media_info, chain.extras))):
            fields["block_mm_infos"] = infos
        return fields

    def _media_info(self, extras: Extras | None) -> dict[str, Any] | None:
        if extras is None or not extras.marks:
            return None
        objects = [
            {
                "mm_hash": int.from_bytes(mark.hash[:8]),
                "offsets": [(max(0, mark.start), min(self._block_size, mark.stop))],
            }
            for mark in extras.marks
        ]
        return {"mm_objects": objects}

    def _remove(self, hashes: list[int]) -> dict[str, Any]:
        for each in hashes:
            del self._held[each]
        return {"type": "removed", "block_hashes": hashes}


def _signed(block_hash: int) -> int:
    return int.from_bytes(block_hash.to_bytes(8), signed=True)
