"""As much of the hub's HTTP API as a download needs, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs: dict[str, str] = {}
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refusals: dict[str, tuple[int, str]] = {}  # file name: status and error code
        self.down = False
        self.requests = 0
        self.downloads: list[str] = []

    def publish(self, files: dict[str, bytes], branch: str = "main") -> str:
        commit = f"{len(self.commits) + 1:040x}"
        self.refs[branch], self.commits[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.down:
            return  # hangs up without an answer
        if path.startswith(prefix := f"/api/models/{MODEL}/revision/"):
            self.describe(path.removeprefix(prefix))
        elif path.startswith(prefix := f"/{MODEL}/resolve/"):
            self.send_file(*path.removeprefix(prefix).split("/", 1))
        else:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def describe(self, revision: str) -> None:
        commit = self.server.refs.get(revision, revision)
        if commit not in self.server.commits:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            return
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        self.reply(200, {}, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())

    def send_file(self, commit: str, name: str) -> None:
        if name in self.server.refusals:
            status, code = self.server.refusals[name]
            if code or self.command == "GET":  # without a code, only the transfer fails
                self.reply(status, {"X-Error-Code": code})
                return
        data = self.server.commits[commit][name]
        if self.command == "GET":
            self.server.downloads.append(name)
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    def reply(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
