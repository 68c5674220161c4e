"""Makes an engine a prefill or a decode engine: its fleet key, and a prefill engine's port."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from saltern.backends.cpu.weight_cache import cache_folder
from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import InvalidOption
from saltern.contracts.handoff import Role
from saltern.contracts.option_kinds import Endpoint
from saltern.contracts.options import EngineOptions
from saltern.engine.disk.labels import load_key
from saltern.engine.disk.layout import Layout
from saltern.engine.handoff.side import Membership
from saltern.engine.handoff.trust import Trust

_BACKLOG = 1024


def join_fleet(
    options: EngineOptions, layout_of: Callable[[str], Layout], peers_file: Path | None = None
) -> Membership | None:
    """Raises InvalidOption. `layout_of` takes a fingerprint."""
    if options.role == "aggregated":
        return None
    key = options.fleet_key
    secret = load_key(cache_folder() / "fleet.key") if key is None else os.fsencode(key)
    terms = Membership(
        trust=Trust(secret, layout_of),
        session_timeout_s=options.kv_session_timeout,
        transfer_timeout_s=options.kv_transfer_timeout,
        peers_file=peers_file,
    )
    if options.role == "decode":
        return terms
    listener = _listen(options.kv_transfer_endpoint or "tcp://127.0.0.1:0")
    host, port = listener.getsockname()[:2]
    named_host, named_port = Endpoint.split(options.kv_transfer_advertise or "tcp://*:0")
    advertised = Endpoint.join(
        _reachable(host) if named_host == "*" else named_host, named_port or port
    )
    return replace(terms, listener=listener, advertised=advertised)


def noted_in(info: EngineInfo, options: EngineOptions, terms: Membership | None) -> EngineInfo:
    info = replace(info, role=cast(Role, options.role))
    if terms is None or terms.listener is None:
        return info
    bound = Endpoint.join(*terms.listener.getsockname()[:2])
    return replace(info, kv_transfer_endpoint=bound, kv_transfer_advertise=terms.advertised)


def _listen(endpoint: str) -> socket.socket:
    host, port = Endpoint.split(endpoint)
    try:
        found = socket.getaddrinfo(
            "0.0.0.0" if host == "*" else host, port, type=socket.SOCK_STREAM
        )
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InvalidOption(
            f"cannot serve KV blocks on {endpoint}: {error}. Choose another --kv-transfer-endpoint."
        ) from None


def _reachable(bound_host: str) -> str:
    """In a container the machine's own name gives its address, but means nothing to others."""
    if not ipaddress.ip_address(bound_host).is_unspecified:
        return bound_host
    name = socket.gethostname()
    with suppress(OSError, UnicodeError):
        if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
            return address
    return name
