"""What two salterns say to each other inside OpenEngine's messages, so that nothing is lost.

A request travels whole in `GenerateRequest.extra`. Each answer to it is a message whose only field
lies outside the schema. Both hold our own types as msgpack, so a new field travels by itself.
Only the data of its tiles goes apart, in `media`, since `extra` would need it as base64.
"""

import base64
import binascii
import hashlib
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import repeat
from typing import Any, TypeVar

import msgspec
from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from saltern.contracts import errors
from saltern.contracts.adapters import Listed, Listing, check_source
from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import EngineError, InvalidRequest, SalternError
from saltern.contracts.kv_events import EventPage
from saltern.contracts.media import Media
from saltern.contracts.request import ACCEPTED, Delta, Request, Sampling
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.tenancy import Tenant

_T = TypeVar("_T")

KEY = "saltern"  # in each `extra`
EVENTS_HEADER = "saltern-extension"  # on SubscribeKvEvents, whose request has no `extra`
CACHED_BLOCKS = "cached_kv_blocks"  # in LoadInfo.attributes
ADAPTERS = "adapters"  # there too, as the stamp of their listing, which a ServerInfo has whole

_FIELD = 1000
_TAG = b"\xc2\x3e"  # that field, with a length
_UNENCODABLE = (OverflowError, TypeError, UnicodeEncodeError)
# A field of Request that is not named here is for operators, so a new one starts out closed.
_FOR_ANYONE = {"id", "prompt", "sampling", "n", "cache_salt", "priority", "fingerprint"}
_FOR_ANYONE |= {"bypass_prefix_cache", "hold_kv", "kv_session", "media"}
_BLANK = Request(id="", prompt=(), sampling=Sampling(max_tokens=0))


class _Reply(Struct, array_like=True):
    """Has a delta, a page or an error."""

    delta: Delta | None = None
    page: EventPage | None = None
    error_kinds: tuple[str, ...] = ()  # its class, and then that one's bases
    error_message: str = ""
    error_fields: dict[str, str | int | None] = {}


def _shape() -> str:
    _, types = msgspec.json.schema_components([Request, _Reply, EngineInfo, Listed])
    shapes = [
        (name, list(each.get("properties", ())), len(each.get("prefixItems", ())))
        for name, each in sorted(types.items())
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]


VERSION = f"1.{_shape()}"
"""It changes with the fields, since an end that did not know one would ignore it."""

_REQUEST, _REPLY = Decoder(Request), Decoder(_Reply)


def write_request(message: Any, request: Request) -> None:
    """Put a request in a GenerateRequest, which then needs only `request_id` and `model`."""
    try:
        # A monotonic time means nothing on another machine, so it starts again on arrival.
        values = {each.name: getattr(request, each.name) for each in fields(request)}
        del values["created_s"]
        values["media"] = _with_data(request.media, repeat(b""))
        packed = encode(values)
        for tile in (tile for each in request.media for tile in each.tiles):
            message.media.add(raw_bytes=tile.data)
    except _UNENCODABLE:
        param = _unencodable_field(request)
        text = f"{param} holds a value of the wrong type, or far out of range."
        raise InvalidRequest(text, param=param) from None
    message.extra[KEY] = {"version": VERSION, "request": base64.b64encode(packed).decode()}


def is_extended(message: Any) -> bool:
    """Whether a GenerateRequest is for `read_request`, and its answers for `write_reply`."""
    return KEY in message.extra


def read_request(message: Any, *, operator: bool, tenant: Tenant | None) -> Request:
    """Raises InvalidRequest. `tenant` is the caller's own. The engine checks the values."""
    for described, _ in message.ListFields():
        if (name := described.name) not in ("request_id", "model", "extra", "media"):
            raise InvalidRequest(f"{name} cannot be combined with extra.{KEY}.", param=name)
    parts = message.extra.fields[KEY].struct_value.fields
    check_version(parts["version"].string_value)
    try:
        request = _REQUEST.decode(base64.b64decode(parts["request"].string_value, validate=True))
    except (ValueError, RecursionError, binascii.Error) as error:
        path = re.findall(r"\.(\w+)", str(error).rpartition(" - at ")[2])
        text = f"The request is malformed: {error}."
        raise InvalidRequest(text, param=path[-1] if path else "extra") from None
    values = {each.name: getattr(request, each.name) for each in fields(request)}
    del values["created_s"]
    if sum(len(each.tiles) for each in request.media) != len(message.media):
        raise InvalidRequest(f"media must hold the tiles that extra.{KEY} names.", param="media")
    values["media"] = _with_data(request.media, (item.raw_bytes for item in message.media))
    if not operator:
        del values["key"]
        _check_unprivileged(values, request.sampling)
    values["tenant"] = request.tenant or tenant
    return Request(**values)


def write_reply(item: Delta | EventPage | SalternError) -> bytes:
    """A serialized GenerateResponse or SubscribeKvEventsResponse. An error is the last."""
    if isinstance(item, SalternError):
        kinds = tuple(kind.__name__ for kind in type(item).__mro__)
        plain = {k: v for k, v in vars(item).items() if isinstance(v, str | int | None)}
        reply = _Reply(None, None, kinds, str(item).encode(errors="replace").decode(), plain)
    else:
        reply = _Reply(item) if isinstance(item, Delta) else _Reply(page=item)
    packed, head = encode(reply), bytearray(_TAG)
    size = len(packed)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((head, bytes([size]), packed))


def read_reply(data: bytes, kind: type[_T]) -> _T:
    """Return the Delta or the EventPage that `write_reply` was given, or raise its error."""
    try:
        found: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        (packed,) = (each.data for each in found if each.field_number == _FIELD)
        reply = _REPLY.decode(packed)
    except (DecodeError, ValueError, TypeError, RecursionError) as error:
        raise EngineError(f"The engine's answer is malformed: {error}.") from None
    item = ACCEPTED if reply.delta == ACCEPTED else reply.delta or reply.page
    if isinstance(item, kind):
        return item
    raise _error(reply)


def write_info(server_info: Any, info: EngineInfo) -> None:
    """Say in a ServerInfo that the extension is spoken. `info` has the present fingerprint."""
    server_info.extra[KEY] = {"version": VERSION, "info": msgspec.json.encode(info).decode()}


def read_info(server_info: Any) -> EngineInfo | None:
    """None if the server does not speak the extension."""
    if KEY not in server_info.extra:
        return None
    parts = server_info.extra.fields[KEY].struct_value.fields
    try:
        check_version(parts["version"].string_value)
        return msgspec.json.decode(parts["info"].string_value, type=EngineInfo)
    except ValueError as error:
        raise EngineError(str(error)) from None


def write_adapters(server_info: Any, listing: Listing) -> None:
    """After `write_info`."""
    server_info.extra[KEY][ADAPTERS] = msgspec.json.encode(listing).decode()


def read_adapters(server_info: Any) -> Listing:
    """Those of a server that does not speak the extension are not known."""
    if KEY not in server_info.extra:
        return ()
    text = server_info.extra.fields[KEY].struct_value.fields[ADAPTERS].string_value
    try:
        listing: Listing = msgspec.json.decode(text or "[]", type=Listing)
        for each in listing:
            check_source(each.adapter.name, each.path)
            if not re.fullmatch(r"[0-9a-f]{64}", each.adapter.digest):
                raise ValueError("a digest is not one of SHA-256")
    except ValueError as error:
        raise EngineError(f"The engine's list of adapters is malformed: {error}.") from None
    return listing


def check_version(version: str) -> None:
    if version != VERSION:
        raise InvalidRequest(
            f"One end speaks version {VERSION} of saltern's extension, and the other "
            f"{version[:40]!a}. Run the same release of saltern on both.",
            param="extra",
        )


def _with_data(media: tuple[Media, ...], data: Iterator[bytes]) -> tuple[Media, ...]:
    return tuple(
        replace(each, tiles=tuple(replace(tile, data=next(data)) for tile in each.tiles))
        for each in media
    )


def _check_unprivileged(values: dict[str, Any], sampling: Sampling) -> None:
    """Hold a caller to what the same key could ask for over HTTP."""
    for name, value in values.items():
        if name not in _FOR_ANYONE and value != getattr(_BLANK, name):
            raise InvalidRequest(f"Only the admin key may set {name}.", param=name)
    settings = {
        each.name: value
        for each in fields(sampling)
        if each.name in SamplingParams.__dataclass_fields__
        and (value := getattr(sampling, each.name)) != each.default
    }
    settings["logit_bias"] = dict(sampling.logit_bias)
    checked = SamplingParams(**settings)
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        if len(getattr(checked, name) or ()) != len(getattr(sampling, name)):
            raise InvalidRequest(f"{name} names a token twice.", param=name)


def _error(reply: _Reply) -> SalternError:
    known = (vars(errors).get(name) for name in reply.error_kinds)
    kind = next((k for k in known if isinstance(k, type) and issubclass(k, SalternError)), None)
    error = (kind or EngineError)(reply.error_message or "The engine's answer is empty.")
    vars(error).update({k: v for k, v in reply.error_fields.items() if k in vars(error)})
    return error


def _unencodable_field(request: Request) -> str | None:
    for holder in (request.sampling, request):
        for each in fields(holder):
            try:
                encode(getattr(holder, each.name))
            except _UNENCODABLE:
                return each.name
    return None
