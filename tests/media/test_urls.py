"""URLs are fetched only from allowed hosts. Every address here is a test's own server."""

import asyncio
import socket
import ssl
import threading
from contextlib import closing

import pytest

from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.limits import MAX_MEDIA_BYTES
from saltern.contracts.options import ModelOptions
from saltern.formats.media.reader import MediaReader
from tests.certificates import make_certificate, needs_openssl
from tests.media.refusals import PART, refused
from tests.media.site import redirect, reply, running_site

FILE = b"a file's bytes"


@pytest.fixture
def site():
    with running_site() as site:
        yield site


@pytest.fixture
def other():
    """Nothing may so much as connect to it."""
    with running_site() as site:
        yield site
        assert site.connections == 0


def fetch(url, *domains, **settings):
    with closing(MediaReader(domains, **settings)) as reader:
        return reader.fetch(url, part=PART)


def test_no_host_is_allowed_by_default(other):
    with refused("127.0.0.1 .* not in --allowed-media-domains"):
        fetch(other.url("/a", FILE))


def test_a_host_is_allowed_with_its_port_or_with_any(site):
    url = site.url("/caf%C3%A9%20a?b=%2F", FILE)
    assert fetch(url, site.domain) == fetch(url, "127.0.0.1") == FILE
    assert fetch(f"HTTP://LocalHost:{site.server_port}/café a?b=%2F#c", "LOCALHOST") == FILE


def test_only_the_very_host_is_allowed(site, other):
    port = other.server_port
    for url, domains in (
        (other.url("/"), [site.domain]),
        (other.url("/"), ["localhost", "27.0.0.1", "127.0.0", "*.127.0.0.1"]),
        (f"http://localhost:{port}/", ["*.localhost", "host"]),
        (f"http://{other.domain}#@{site.domain}/", [site.domain]),
        (f"http://{other.domain}/{site.domain}", [site.domain]),
    ):
        with refused("not in --allowed-media-domains"):
            fetch(url, *domains)
    for url in (f"http://{site.domain}@{other.domain}/", f"http://{other.domain}\\@{site.domain}"):
        with refused("a user or a password"):
            fetch(url, site.domain, other.domain)
    for url in ("http://", "http://[::1", "http://127.0.0.1:port/", "http://127.0.0.1 /"):
        with refused("not valid"):
            fetch(url, site.domain)
    assert site.connections == 0


def test_a_wildcard_allows_subdomains(site):
    assert fetch(site.url("/a", FILE), "*.0.0.1") == FILE  # no name server is asked


def test_every_redirect_is_checked(site, other, tmp_path):
    site.url("/b/file", FILE)
    assert fetch(site.url("/b/moved", redirect("file")), site.domain) == FILE
    (tmp_path / "file").write_bytes(FILE)
    for location, reason in (
        (other.url("/a", FILE), "redirects to 127.0.0.1 .* not in --allowed-media-domains"),
        (f"//{other.domain}/a", "not in --allowed-media-domains"),
        ((tmp_path / "file").as_uri(), "other than http or https"),
        ("/away", "redirects more than 5 times"),
        ("http://[", "a broken reply"),
    ):
        site.url("/away", redirect(location))
        with refused(reason):
            fetch(site.url("/first", redirect("/away")), site.domain)


def test_no_proxy_credential_or_cookie_is_used(site, other, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, other.url(""))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    site.url("/file", FILE)
    assert fetch(site.url("/moved", redirect("/file")), site.domain) == FILE
    sent = {name for _, headers in site.requests for name in headers}
    assert sent == {"Host", "User-Agent", "Accept", "Accept-Encoding", "Connection"}


def endless(start, piece, pause_s=0.0, begun=None, ended=None):
    def write(handler):
        try:
            handler.wfile.write(start)
            while not threading.Event().wait(pause_s):
                handler.wfile.write(piece)
                if begun:
                    begun.set()
        finally:
            if ended:
                ended.set()

    return write


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        (reply(404), "status 404"),
        (reply(302), "status 302"),
        (reply(200), "the file is empty"),
        (reply(200, FILE, {"Content-Length": 100}), "ended 86 bytes early"),
        (reply(200, FILE, {"Content-Encoding": "gzip"}), "Content-Encoding"),
        (reply(200, FILE, {"Content-Length": MAX_MEDIA_BYTES + 1}), "67108865 bytes.* 67108864"),
        (endless(b"HTTP/1.0 200 OK\r\n\r\n", bytes(2**20)), "over the limit of 67108864"),
        (lambda handler: handler.wfile.write(b"not HTTP\r\n"), "a broken reply"),
    ],
)
def test_a_bad_reply_is_refused_without_showing_the_url(site, page, reason):
    with refused(reason) as caught:
        fetch(site.url("/a?token=secret", page), site.domain)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_trickle_does_not_renew_the_time_limit(site, start):
    with refused("passed the limit of 0.1 s"):
        fetch(site.url("/a", endless(start, b"x", 0.01)), site.domain, fetch_timeout_s=0.1)


@pytest.fixture
def silent_resolver(monkeypatch):
    """It takes the system's place, so no name server is asked. The second event ends its wait."""
    asked, over = threading.Event(), threading.Event()

    def look_up(*_, **__):
        asked.set()
        over.wait(20)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    yield asked, over
    over.set()


def test_the_look_up_of_a_name_is_within_the_time_limit(silent_resolver):
    with refused("passed the limit of 0.1 s"):
        fetch("http://localhost/a", "localhost", fetch_timeout_s=0.1)
    silent_resolver[1].set()
    with refused("localhost failed: no such name"):
        fetch("http://localhost/a", "localhost")


def test_closing_ends_the_wait_for_a_name(silent_resolver):
    async def scenario(reader):
        task = asyncio.create_task(reader.run(lambda: reader.fetch("http://localhost", part=PART)))
        assert await asyncio.to_thread(silent_resolver[0].wait, 30)
        reader.close()
        await task

    with pytest.raises(EngineError, match="was stopped"):
        asyncio.run(scenario(MediaReader(["localhost"])))


def test_cancelling_ends_a_download(site):
    begun, ended = threading.Event(), threading.Event()
    url = site.url("/a", endless(b"HTTP/1.0 200 OK\r\n\r\n", b"x", 0.01, begun, ended))

    async def scenario(reader):
        task = asyncio.create_task(reader.run(lambda: reader.fetch(url, part=PART)))
        assert await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        assert await asyncio.to_thread(ended.wait, 30)

    with closing(MediaReader([site.domain], fetch_timeout_s=600)) as reader:
        asyncio.run(scenario(reader))


@needs_openssl
def test_https_needs_a_trusted_certificate_for_the_host(tmp_path, monkeypatch):
    make_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with running_site(tls) as site:
        url = site.url("/a", FILE)
        with refused("certificate of 127.0.0.1 is not trusted"):
            fetch(url, site.domain)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert fetch(url, site.domain) == FILE
        with refused("certificate of localhost is not trusted"):
            fetch(url.replace("127.0.0.1", "localhost"), "localhost")


def test_the_option_takes_hosts_alone():
    for given in (["A.test,*.b.test", "[::1]:81"], '["a.test", "*.b.test [::1]:81"]'):
        domains = ModelOptions(allowed_media_domains=given).allowed_media_domains
        assert domains == ("a.test", "*.b.test", "[::1]:81")
    for bad in ("*", "", "https://a.test", "a.test/path", "a.test:0", "a*.test", 7):
        with pytest.raises(InvalidOption, match="--allowed-media-domains"):
            ModelOptions(allowed_media_domains=bad)
