"""Readers of each encoding of KV events, which predict a request's hit from what the docs say."""

import hashlib
import struct
from types import SimpleNamespace

import msgspec

from saltern.contracts.openengine import schema
from saltern.frontends.dynamo.mirror import Mirror as DynamoMirror
from saltern.frontends.grpc.events import batches
from saltern.frontends.kv_json import event_json
from saltern.transport.routing.index import CacheView, Prompt
from saltern.transport.zeromq.batches import pack_batch
from tests.engine.onlooker import SHAPE

SIZE = 16


def content_hash(media):
    first = media.tiles[0].start
    parts = (
        struct.pack("<q", t.start - first) + hashlib.sha256(t.data).digest() for t in media.tiles
    )
    return hashlib.sha256(b"".join(parts)).hexdigest()


class Reader:
    """A block's path is its owner, and the tokens, adapter and media of each block up to it."""

    def __init__(self):
        self.paths = {}
        self.uuids = set()

    def store(self, block, parent, owner, tokens, adapter, media):
        assert block not in self.paths
        above = (owner,) if parent is None else self.paths[parent]
        self.paths[block] = (*above, (tuple(tokens), adapter, tuple(media)))
        return block

    def remove(self, blocks):
        for block in blocks:
            del self.paths[block]

    def predict(self, request):
        held, path = set(self.paths.values()), ((request.namespace.tenant, request.cache_salt),)
        adapter = request.adapter and request.adapter.digest
        for start in range(0, len(request.prompt), SIZE):
            media = tuple(
                self.place(content_hash(each), each.tiles[0].start - start)
                for each in request.media
                if each.tiles[0].start - SIZE < start < each.tiles[-1].start + SHAPE.tile_tokens
            )
            path += ((request.prompt[start : start + SIZE], adapter, media),)
            if path not in held:
                break
        return start

    def place(self, digest, offset):
        return digest, offset


class Json(Reader):
    def read(self, page):
        for event in page.events:
            info = SimpleNamespace(max_model_len=512, block_size=SIZE)
            data = msgspec.json.decode(msgspec.json.encode(event_json(event, info)))["data"]
            if data["type"] == "created":
                self.paths.clear()
            self.remove(data.get("block_hashes", ()))
            parent = data.get("parent_hash")
            for block in data.get("blocks", ()):
                keys = block.get("mm_keys", ())
                self.uuids.update(key["uuid"] for key in keys)
                parent = self.store(
                    block["block_hash"],
                    parent,
                    (block["tenant"], block["cache_salt"]),
                    [token["token_id"] for token in block["tokens"]],
                    block.get("lora_digest"),
                    [(key["hash"], key["position"] - key["start_offset"]) for key in keys],
                )


class ZeroMq(Reader):
    def read(self, page):
        for event in msgspec.msgpack.decode(pack_batch(page.events))[1]:
            if event["type"] == "AllBlocksCleared":
                self.paths.clear()
            elif event["type"] == "BlockRemoved":
                self.remove(event["block_hashes"])
            else:
                self._stored(event)

    def _stored(self, event):
        parent, owner = event["parent_block_hash"], (event["tenant"], event["cache_salt"])
        self.uuids.update(key["uuid"] for keys in event.get("mm_keys", ()) for key in keys)
        assert (event["lora_id"] is None) == (event["lora_name"] is None)
        for at, block in enumerate(event["block_hashes"]):
            keys = event["extra_keys"][at] or []
            words = [event["lora_name"], owner[1] if parent is None else None]
            assert [key for key in keys if isinstance(key, str)] == list(filter(None, words))
            media = [tuple(key) for key in keys if isinstance(key, list)]
            tokens = event["token_ids"][at * SIZE :][:SIZE]
            parent = self.store(block, parent, owner, tokens, event.get("lora_digest"), media)


class OpenEngine(Reader):
    def read(self, page):
        for data in batches(page):
            for event in schema.SubscribeKvEventsResponse.FromString(data).batch.events:
                if event.HasField("all_blocks_cleared"):
                    self.paths.clear()
                self.remove(each.value for each in event.block_removed.block_hashes)
                self._stored(event.block_stored)

    def _stored(self, event):
        parent = event.parent_block_hash.value or None
        for at, block in enumerate(event.block_hashes):
            values, owner, adapter, media = list(event.extra_keys[at].values), None, None, []
            if parent is None:
                values, owner = values[:-2], tuple(each or None for each in ["", "", *values][-2:])
            for kind, digest, *rest in (value.split(":", 3) for value in values):
                if kind == "lora":
                    adapter = digest
                else:
                    media.append((digest, int(rest[0])))
                    self.uuids.add(rest[1] if rest[1:] else None)
            assert bool(adapter) == bool(event.lora_name) == bool(event.lora_id)
            tokens = event.token_ids[at * SIZE : (at + 1) * SIZE]
            parent = self.store(block.value, parent, owner, tokens, adapter, media)


class Dynamo(Reader):
    """Its events have no tenant, so that comes from the change itself."""

    def __init__(self):
        super().__init__()
        self._mirror = DynamoMirror(SIZE)

    def read(self, page):
        for change in (event.data for event in page.events):
            if (told := self._mirror.tell(change)) is None:
                continue
            if told["type"] == "removed":
                self.remove(told["block_hashes"])
                continue
            parent, owner = told["parent_hash"], (change.namespace.tenant, told["cache_salt"])
            adapter = told.get("lora_name", "").partition("@")[2] or None
            infos = told.get("block_mm_infos", [None] * len(told["block_hashes"]))
            for at, (block, info) in enumerate(zip(told["block_hashes"], infos, strict=True)):
                objects = info["mm_objects"] if info else ()
                media = [(each["mm_hash"], each["offsets"][0][0]) for each in objects]
                tokens = told["token_ids"][at * SIZE :][:SIZE]
                parent = self.store(block, parent, owner, tokens, adapter, media)

    def place(self, digest, offset):
        return int(digest[:16], 16), max(0, offset)


class Router:
    def __init__(self):
        self._view = CacheView(SIZE)

    def read(self, page):
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(page), type=type(page)).events:
            self._view.apply(event.data)

    def predict(self, request):
        most = (len(request.prompt) - 1) // SIZE * SIZE
        return min(most, self._view.cached_tokens(Prompt.of(request, SHAPE)))
