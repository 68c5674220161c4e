"""Downloads a URL from an allowed host. It uses no proxy, and sends no credentials or cookies."""

import http.client
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO
from urllib.parse import quote, urljoin, urlsplit

from saltern.contracts.limits import MAX_MEDIA_BYTES
from saltern.contracts.option_kinds import Domains
from saltern.formats.media.patience import current_caller
from saltern.formats.media.wire import Refused

_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 16384
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z\d_-]+(\.[a-z\d_-]+)*|[\da-f:.]+")
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
_CHUNK_BYTES = 2**18
_LOOK_UPS = threading.Semaphore(256)  # under way, with those that nobody waits for any more


@dataclass(frozen=True, slots=True)
class _Place:
    """The host that is checked is the very one that is dialled, so no two parsers can differ."""

    secure: bool
    host: str
    port: int
    target: str


class Fetcher:
    def __init__(self, allowed_domains: Iterable[str], timeout_s: float) -> None:
        self._allowed = [Domains.split(domain) for domain in allowed_domains]
        self._timeout_s = timeout_s

    def fetch(self, url: str, file: IO[bytes]) -> None:
        """The messages name the host alone, since the rest of a URL may be a secret."""
        deadline = time.monotonic() + self._timeout_s
        for hops in range(_MAX_REDIRECTS + 1):
            place = self._allowed_place(url, "the URL redirects to" if hops else "the URL names")
            try:
                with _get(place, self._tls if place.secure else None, deadline) as response:
                    location = response.getheader("Location")
                    if response.status not in _REDIRECTS or not location:
                        return _save(response, place.host, file)
                url = urljoin(url, quote(location, safe=_PRINTABLE, encoding="latin-1"))
            except TimeoutError:
                raise Refused(
                    f"the download from {place.host} passed the limit of {self._timeout_s:g} s"
                ) from None
            except ssl.SSLCertVerificationError as error:
                message = f"the certificate of {place.host} is not trusted: {error.verify_message}"
                raise Refused(message) from None
            except (OSError, ValueError, http.client.HTTPException) as error:
                cause = error.strerror if isinstance(error, OSError) else None
                message = f"the download from {place.host} failed: {cause or 'a broken reply'}"
                raise Refused(message) from None
        raise Refused(f"the URL redirects more than {_MAX_REDIRECTS} times")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _allowed_place(self, url: str, subject: str) -> _Place:
        place = _parse(url, subject)
        for host, port in self._allowed:
            fits = place.host.endswith(host[1:]) if host[0] == "*" else place.host == host
            if fits and port in (None, place.port):
                return place
        raise Refused(
            f"{subject} {place.host} (port {place.port}), which is not in "
            "--allowed-media-domains. Send the file itself, as a data URL."
        )


def _parse(url: str, subject: str) -> _Place:
    if len(url) > _MAX_URL_CHARACTERS:
        raise Refused(f"the URL has {len(url)} characters, and the limit is {_MAX_URL_CHARACTERS}")
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").removesuffix(".").encode("idna").decode().lower()
        port = parts.port
        target = quote((parts.path or "/") + (parts.query and "?" + parts.query), safe=_PRINTABLE)
    except ValueError:
        raise Refused(f"{subject} an address that is not valid") from None
    if parts.scheme not in _PORTS:
        raise Refused(f"{subject} something other than http or https")
    if "@" in parts.netloc:
        raise Refused(f"{subject} a user or a password, and those are never sent")
    if len(host) > 253 or not _HOST.fullmatch(host):
        raise Refused(f"{subject} an address that is not valid")
    return _Place(parts.scheme == "https", host, port or _PORTS[parts.scheme], target)


@contextmanager
def _get(
    place: _Place, tls: ssl.SSLContext | None, deadline: float
) -> Iterator[http.client.HTTPResponse]:
    with ExitStack() as stack:
        link = stack.enter_context(_dial(place, deadline))
        stack.enter_context(current_caller().watching(link, deadline - time.monotonic()))
        link.settimeout(None)
        connection = stack.enter_context(
            closing(http.client.HTTPConnection(place.host, place.port))
        )
        if tls is not None:
            link = tls.wrap_socket(link, server_hostname=place.host)
            connection.default_port = _PORTS["https"]  # which the Host header then leaves out
        connection.sock = link
        headers = {"User-Agent": "saltern", "Accept": "*/*", "Connection": "close"}
        connection.request("GET", place.target, headers=headers)
        yield stack.enter_context(connection.getresponse())


def _look_up(place: _Place, deadline: float) -> list[str]:
    """Nothing interrupts the system's resolver, so it runs on a thread that can be left behind."""
    answer, caller = Future[list[str]](), current_caller()

    def ask() -> None:
        try:
            found = socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)
            answer.set_result([str(address[0]) for *_, address in found])
        except Exception as error:
            answer.set_exception(error)
        finally:
            _LOOK_UPS.release()

    caller.wait(lambda wait_s: _LOOK_UPS.acquire(timeout=wait_s), deadline)
    try:
        threading.Thread(target=ask, name="media-look-up", daemon=True).start()
    except RuntimeError:  # no thread is to be had
        _LOOK_UPS.release()
        raise
    caller.wait(lambda wait_s: wait([answer], wait_s).done, deadline)
    return answer.result()


def _dial(place: _Place, deadline: float) -> socket.socket:
    """The host's addresses share the time that is left."""
    found = _look_up(place, deadline)
    failure: OSError = TimeoutError()
    for tried, address in enumerate(found):
        current_caller().check()
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        try:
            share_s = left_s / min(2, len(found) - tried)
            return socket.create_connection((address, place.port), share_s)
        except OSError as error:
            failure = error
    raise failure


def _save(response: http.client.HTTPResponse, host: str, file: IO[bytes]) -> None:
    if response.status != http.HTTPStatus.OK:
        raise Refused(f"{host} answered with status {response.status}")
    if response.getheader("Content-Encoding", "identity").lower() not in ("identity", ""):
        raise Refused(f"{host} sent the file with a Content-Encoding that was not asked for")
    limit = f"the limit of {MAX_MEDIA_BYTES} bytes"
    if (response.length or 0) > MAX_MEDIA_BYTES:
        raise Refused(f"the file at {host} has {response.length} bytes, which is over {limit}")
    while chunk := response.read(_CHUNK_BYTES):
        if file.tell() + len(chunk) > MAX_MEDIA_BYTES:
            raise Refused(f"the file at {host} is over {limit}")
        file.write(chunk)
    if response.length:
        raise Refused(f"the download from {host} ended {response.length} bytes early")
