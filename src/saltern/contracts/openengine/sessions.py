"""A KV session as OpenEngine's KvSessionRef. Its `session_id` is the whole signed reference."""

from typing import Any

from saltern.contracts.errors import SessionRefused
from saltern.contracts.handoff import TRANSFER_BACKEND, KvSession


def write_session(reference: Any, session: KvSession) -> None:
    reference.session_id = session.token
    reference.transfer_backend = TRANSFER_BACKEND
    reference.endpoints.add(host=session.host, port=session.port, protocol="tcp")


def read_session(reference: Any) -> KvSession:
    """Raises SessionRefused. The other fields may be left out, but not changed."""
    if reference.transfer_backend not in ("", TRANSFER_BACKEND):
        raise SessionRefused(f"The KV session's transfer_backend must be {TRANSFER_BACKEND}.")
    session = KvSession.from_token(reference.session_id)
    if reference.dp_rank:
        raise SessionRefused("The KV session's dp_rank must be 0.")
    if any((each.host, each.port) != (session.host, session.port) for each in reference.endpoints):
        raise SessionRefused("The KV session's endpoints are not those that its engine gave.")
    return session
