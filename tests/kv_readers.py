"""Outside readers of KV events, in both formats. Each checks what it reads as it goes."""

import http.client
import json
import socket
from collections import Counter
from contextlib import closing, contextmanager

import msgspec
import zmq

DEADLINE_S = 60


class Mirror:
    """A block must come once, after its parent and in its namespace, and go before it."""

    def __init__(self):
        self.blocks = {}  # by unsigned hash: the parent, the tokens, the tenant and the salt
        self.clearings = 0

    def usage(self):
        return dict(Counter(block[2:] for block in self.blocks.values()))

    def read_json(self, *events):
        for data in (event["data"] for event in events):
            if data["type"] == "created":
                self._clear()
            elif data["type"] == "removed":
                self._remove(data["block_hashes"])
            else:
                parent = data["parent_hash"]
                for block in data["blocks"]:
                    tokens = [token["token_id"] for token in block["tokens"]]
                    parent = self._store(block["block_hash"], parent, tokens, block)
        return self

    def read_batch(self, payload):
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for event in events:
            hashes = event.get("block_hashes", [])
            assert all(-(2**63) <= each < 2**63 for each in hashes)
            if event["type"] == "AllBlocksCleared":
                self._clear()
            elif event["type"] == "BlockRemoved":
                self._remove([each % 2**64 for each in hashes])
            else:
                size, parent = event["block_size"], event["parent_block_hash"]
                parent = parent and parent % 2**64
                for at, each in enumerate(hashes):
                    tokens = event["token_ids"][at * size : (at + 1) * size]
                    parent = self._store(each % 2**64, parent, tokens, event)

    def _clear(self):
        self.blocks.clear()
        self.clearings += 1

    def _store(self, block_hash, parent, tokens, fields):
        owner = fields["tenant"], fields["cache_salt"]
        assert block_hash not in self.blocks
        assert parent is None or self.blocks[parent][2:] == owner
        self.blocks[block_hash] = (parent, tokens, *owner)
        return block_hash

    def _remove(self, hashes):
        for each in hashes:
            assert all(block[0] != each for block in self.blocks.values())
            del self.blocks[each]


def by_namespace(rows):
    return {(row["tenant"], row["cache_salt"]): row["blocks"] for row in rows}


class Stream:
    def __init__(self, response):
        self.response = response
        self.mirror = Mirror()
        self.ids = []  # None for an event without one

    def message(self):
        """The next message's fields. A comment's has no name."""
        lines = iter(lambda: self.response.readline().decode().removesuffix("\n"), "")
        return dict(line.split(": ", 1) for line in lines)

    def next(self):
        while "" in (fields := self.message()):
            pass
        event = json.loads(fields["data"])
        self.ids.append(fields.get("id"))
        assert self.ids[-1] in (None, f"{event['epoch']}-{event['event_id']}")
        self.mirror.read_json(event)
        return event

    def until(self, usage):
        events = [self.next()]
        while self.ids[-1] is None or self.mirror.usage() != usage:
            events.append(self.next())
        return events


@contextmanager
def streaming(port, last_id=None):
    """Its socket holds little, so that the server soon notices if it is not read."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.sock = socket.socket()
        connection.sock.settimeout(DEADLINE_S)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        connection.sock.connect(("127.0.0.1", port))
        headers = {} if last_id is None else {"Last-Event-ID": last_id}
        connection.request("GET", "/kv_cache_events/stream", headers=headers)
        with connection.getresponse() as response:
            assert response.status == 200
            assert response.getheader("content-type").startswith("text/event-stream")
            yield Stream(response)


@contextmanager
def _dialled(kind, endpoint):
    with zmq.Context() as context, context.socket(kind) as peer:
        peer.linger, peer.rcvtimeo = 0, DEADLINE_S * 1000
        peer.connect(endpoint)
        yield peer


def replay(endpoint, start):
    request = start if isinstance(start, bytes) else start.to_bytes(8, "big")
    with _dialled(zmq.DEALER, endpoint) as dealer:
        dealer.send_multipart([b"", request])
        frames = iter(dealer.recv_multipart, [b"", b"\xff" * 8, b""])
        return [(int.from_bytes(sequence, "big"), payload) for _, sequence, payload in frames]


class Subscriber:
    """It fills any gap by replay."""

    def __init__(self, peer, replay_endpoint):
        self.peer = peer
        self.mirror = Mirror()
        self.batches = []
        self._replay_endpoint = replay_endpoint

    def next(self):
        topic, number, payload = self.peer.recv_multipart()
        sequence = int.from_bytes(number, "big")
        assert (topic, len(number)) == (b"", 8)
        wanted = self.batches[-1][0] + 1 if self.batches else 0
        assert sequence >= wanted
        missed = replay(self._replay_endpoint, wanted) if sequence > wanted else []
        for batch in [*(each for each in missed if each[0] < sequence), (sequence, payload)]:
            self.batches.append(batch)
            self.mirror.read_batch(batch[1])
        return msgspec.msgpack.decode(payload)[1]

    def until(self, usage):
        events = self.next()
        while self.mirror.usage() != usage:
            events += self.next()
        return events


@contextmanager
def subscribing(endpoint, replay_endpoint):
    with _dialled(zmq.SUB, endpoint) as peer:
        peer.subscribe(b"")
        yield Subscriber(peer, replay_endpoint)
