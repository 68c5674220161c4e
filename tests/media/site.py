"""A web server on loopback, for media URLs to point at."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    """A page is bytes, or a function that writes the reply through the request's handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme = "http"
        self.pages = {}
        self.requests = []  # the path and the headers of each
        self.connections = 0

    @property
    def domain(self):
        return f"127.0.0.1:{self.server_port}"

    def url(self, path, page=None):
        if page is not None:
            self.pages[path] = page
        return f"{self.scheme}://{self.domain}{path}"

    def verify_request(self, request, client_address):
        self.connections += 1
        return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path, reply(404))
        with suppress(OSError):
            (page if callable(page) else reply(200, page))(self)

    def log_message(self, format, *args):
        pass


def reply(status, body=b"", headers=None):
    def write(handler):
        handler.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return write


def redirect(location):
    return reply(302, headers={"Location": location, "Set-Cookie": "seen=1"})


@contextmanager
def running_site(tls=None):
    with Site() as site:
        if tls is not None:
            site.socket, site.scheme = tls.wrap_socket(site.socket, server_side=True), "https"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
