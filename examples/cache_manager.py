"""An outside cache manager: it mirrors a server's prefix cache from the events alone.

It prints the blocks of each tenant and salt whenever they change, until Ctrl-C. With --evict it
drops that salt, waits for the events to confirm it, and exits. It needs only the standard library.
"""

import argparse
import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any

Namespace = tuple[str | None, str | None]  # a tenant and a salt

SILENCE_S = 60  # the server sends a keep-alive far more often


class Server:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def evict(self, namespace: Namespace) -> int:
        body = json.dumps({"tenant": namespace[0], "cache_salt": namespace[1]}).encode()
        with self._open("/kv_cache/evict", {"Content-Type": "application/json"}, body) as reply:
            return int(json.load(reply)["blocks"])

    def follow(self) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each event's data, and whether the mirror is whole after it. It reconnects."""
        resume: dict[str, str] = {}
        while True:
            try:
                with self._open("/kv_cache_events/stream", resume) as lines:
                    for event_id, data in _events(lines):
                        # In a snapshot, only the last event has an id.
                        resume = {"Last-Event-ID": event_id} if event_id else resume
                        yield data, event_id is not None
            except (OSError, HTTPException) as error:
                if not resume or (isinstance(error, urllib.error.HTTPError) and error.code < 500):
                    raise
                print(f"Reconnecting: {error}", file=sys.stderr)
            time.sleep(1)

    def _open(self, path: str, headers: dict[str, str], body: bytes | None = None) -> HTTPResponse:
        request = urllib.request.Request(self._url + path, body, self._headers | headers)
        reply: HTTPResponse = self._opener.open(request, timeout=SILENCE_S)
        return reply


def _events(lines: HTTPResponse) -> Iterator[tuple[str | None, dict[str, Any]]]:
    event_id = None
    for line in lines:
        if line.startswith(b"id: "):
            event_id = line[4:].decode().strip()
        elif line.startswith(b"data: {") and line.endswith(b"\n"):
            event = json.loads(line[6:])
            if "error" in event:  # the server is stopping
                return
            yield event_id, event["data"]
            event_id = None


class Mirror:
    def __init__(self) -> None:
        self._owners: dict[int, Namespace] = {}  # by block hash
        self.blocks: Counter[Namespace] = Counter()

    def apply(self, data: dict[str, Any]) -> None:
        """An `updated` block has only moved between memory and disk, which changes no count."""
        if data["type"] == "created":
            self._owners.clear()
            self.blocks.clear()
        elif data["type"] == "stored":
            for block in data["blocks"]:
                owner = self._owners[block["block_hash"]] = block["tenant"], block["cache_salt"]
                self.blocks[owner] += 1
        elif data["type"] == "removed":
            for block_hash in data["block_hashes"]:
                owner = self._owners.pop(block_hash)
                self.blocks[owner] -= 1
                if not self.blocks[owner]:
                    del self.blocks[owner]

    def table(self) -> str:
        rows = [f"{count:8}  {describe(owner)}" for owner, count in self.blocks.most_common()]
        return "\n".join([f"{self.blocks.total()} blocks cached", *rows])


def describe(namespace: Namespace) -> str:
    """Callers choose their salts, so one may hold a terminal's control codes."""
    return f"tenant {json.dumps(namespace[0])}, salt {json.dumps(namespace[1])}"


def manage(server: Server, victim: Namespace | None) -> None:
    mirror, shown, evicted = Mirror(), "", False
    for data, whole in server.follow():
        mirror.apply(data)
        if not whole:
            continue
        if (table := mirror.table()) != shown:
            print(shown := table, flush=True)
        if victim is None:
            continue
        if not evicted:
            print(f"Evicted {server.evict(victim)} blocks of {describe(victim)}", flush=True)
            evicted = True
        if victim not in mirror.blocks:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--admin-key", help="default: $SALTERN_ADMIN_KEY")
    parser.add_argument("--evict", metavar="SALT", help="drop the blocks of this salt, and exit")
    parser.add_argument("--tenant", help="whose salt that is; alone, it drops its unsalted blocks")
    given = parser.parse_args()
    victim = (given.tenant, given.evict)
    server = Server(given.url, given.admin_key or os.environ.get("SALTERN_ADMIN_KEY"))
    try:
        manage(server, None if victim == (None, None) else victim)
    except KeyboardInterrupt:
        pass
    except urllib.error.HTTPError as error:
        sys.exit(f"error: {error.code} {error.read().decode(errors='replace')}")
    except (OSError, HTTPException, ValueError) as error:
        sys.exit(f"error: cannot follow {given.url}: {error}")


if __name__ == "__main__":
    main()
