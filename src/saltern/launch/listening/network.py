"""The port, TLS and the open-file limit: all settled before the model is looked at."""

import importlib.util
import os
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import ServerOptions

BACKLOG = 4096
_MOST_FILES = 2**20  # Linux's usual ceiling, for a hard limit that is infinite


def listen(options: ServerOptions) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidOption(f"--host {options.host} cannot be resolved: {error}") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise InvalidOption(
            f"cannot listen on {options.host} port {options.port}: "
            f"{os.strerror(error.errno or 0)}. Choose another --port or --host."
        ) from None


@contextmanager
def reserve_grpc_port(listener: socket.socket, options: ServerOptions) -> Iterator[int | None]:
    """Keep the port for the frontends, which each listen on it, since gRPC inherits no socket."""
    if options.grpc_port is None:
        yield None
        return
    if not all(map(importlib.util.find_spec, ("grpc", "grpc_health", "grpc_reflection"))):
        raise InvalidOption(
            '--grpc-port needs grpcio. In a clone of saltern, run: pip install ".[grpc]"'
        )
    host, _, *scope = listener.getsockname()
    with socket.socket(listener.family) as holder:
        try:
            # Unlike the holder, this fails on a port that another saltern has.
            address = (host, options.grpc_port, *scope)
            with socket.create_server(address, family=listener.family) as probe:
                address = probe.getsockname()
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        except OSError as error:
            raise InvalidOption(
                f"cannot listen on {options.host} port {options.grpc_port}: "
                f"{os.strerror(error.errno or 0)}. Choose another --grpc-port."
            ) from None
        yield address[1]


def url_of(listener: socket.socket, options: ServerOptions) -> str:
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{port}"


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    certificate, key = options.ssl_certfile, options.ssl_keyfile
    if certificate is None:
        if key is not None:
            raise InvalidOption("--ssl-keyfile needs --ssl-certfile.")
        return None
    for flag, name in (("--ssl-certfile", certificate), ("--ssl-keyfile", key)):
        try:
            Path(name or certificate).open("rb").close()
        except OSError as error:
            raise InvalidOption(f"{flag} {name} cannot be read: {error.strerror}.") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        raise InvalidOption(f"--ssl-certfile {certificate} holds no PEM certificate.") from None

    key_file = f"--ssl-keyfile {key}" if key else f"--ssl-certfile {certificate}"

    def refuse_password() -> str:  # OpenSSL would ask on the terminal, and wait
        raise InvalidOption(f"{key_file} is encrypted. Decrypt it with `openssl pkey`.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"{key_file} is not the key of the certificate in {certificate}."
        elif error.reason:
            problem = f"--ssl-certfile {certificate} cannot be used: {error.reason}."
        else:
            advice = "" if key else " Give --ssl-keyfile."
            problem = f"{key_file} holds no PEM private key.{advice}"
        raise InvalidOption(problem) from None
    return context


def raise_open_file_limit() -> None:
    """Each client takes a descriptor, and the soft limit is often 1,024. Children inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def occupy_standard_descriptors() -> None:
    """If one were closed, the next socket would take its number and be written to."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
