"""Finds an engine's gRPC address. LMDeploy's clients know an engine by its HTTP URL."""

import asyncio
from pathlib import Path
from urllib.parse import urlsplit

from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import Url
from saltern.transport import operator_http
from saltern.transport.remote.link import ANSWER_S
from saltern.transport.remote.target import Target


async def locate(url: str, *, key: str | None = None, ca_file: Path | None = None) -> str:
    """The address as RemoteEngine spells it. Only an HTTP URL is asked. Raises SalternError."""
    if url.lower().startswith(("http://", "https://")):
        url = await asyncio.to_thread(_ask, url, key, ca_file)
    return Target.parse(url, key=None, ca_file=None).address


def _ask(url: str, key: str | None, ca_file: Path | None) -> str:
    try:
        url = Url().check(url)
    except ValueError as error:
        raise InvalidOption(f"An engine's URL {error}.") from None
    reply = operator_http.call(f"{url}/server_info", key=key, timeout_s=ANSWER_S, ca_file=ca_file)
    match reply.body:
        case {"options": {"grpc_port": int(port)}}:
            parts = urlsplit(url)
            host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
            return f"{'grpcs' if parts.scheme == 'https' else 'grpc'}://{host}:{port}"
    raise InvalidOption(f"The server at {url} has no gRPC port. Start it with --grpc-port.")
