"""The console: its files, which hold no secret and need no key, and the facts it starts from."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Request, Response

from saltern.contracts.client import KIND_NAMES
from saltern.frontends.context import ServerContext
from saltern.frontends.http.routes.status import installed_version
from saltern.frontends.http.wire.access import require_api_key
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.wording import quote

_FOLDER = "/console/"
# Not `mimetypes`, which follows the machine's own tables: a browser refuses a mistyped module.
_MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Cache-Control": "no-cache",  # checked by ETag, so an upgrade never mixes old and new modules
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SHOWN_DEFAULTS = ("max_tokens", "min_p", "repetition_penalty", "temperature", "top_k", "top_p")


@dataclass(frozen=True, slots=True)
class _File:
    content: bytes
    media_type: str
    etag: str


def is_console_file(path: str) -> bool:
    return path == "/" or path.startswith(_FOLDER)


def console_files_router() -> APIRouter:
    """It needs no model, so it can answer while one loads."""
    router = group_router("status", guard=None)

    @router.head("/", include_in_schema=False)
    @router.get("/", response_class=Response)
    async def console(request: Request) -> Response:
        """The console, for a browser. The page needs no key, and asks for one."""
        return _send("index.html", request)

    @router.api_route(_FOLDER + "{name:path}", methods=["GET", "HEAD"], include_in_schema=False)
    async def console_file(name: str, request: Request) -> Response:
        if name == "index.html" or name not in _files():  # the page's links start from the root
            raise HttpError(404, f"the console has no file {quote(name)}; it is at /")
        return _send(name, request)

    return router


def console_facts_router(context: ServerContext) -> APIRouter:
    router = group_router("status", require_api_key(context))

    @router.get("/console.json", include_in_schema=False)
    async def console_facts() -> Response:
        model = context.model
        facts = {
            "version": installed_version(),
            "model": model.name,
            "kind": model.info.kind,
            "kind_name": KIND_NAMES[model.info.kind],
            "encoder": model.info.kind not in ("generator", "transcriber"),
            "has_chat_template": model.chat_template is not None,
            "thinks": model.thinks,
            "modalities": model.modalities,
            "max_model_len": model.info.max_model_len,
            "defaults": {name: vars(model.defaults)[name] for name in _SHOWN_DEFAULTS},
            "prefix_caching": context.options.get("enable_prefix_caching", True),
            "router": context.nodes is not None,
            "key_needed": context.keyring.key_needed,
            "has_admin_key": context.admin_key is not None,
        }
        return json_response(facts, headers={"Cache-Control": "no-store"})

    return router


def _send(name: str, request: Request) -> Response:
    file = _files()[name]
    headers = {**_HEADERS, "ETag": file.etag}
    if file.etag in request.headers.get("if-none-match", ""):  # in a list, or weakened by a proxy
        return Response(status_code=304, headers=headers)
    return Response(file.content, headers=headers, media_type=file.media_type)


@functools.cache
def _files() -> dict[str, _File]:
    """A request can only name a key of this table, so no path of a caller's meets the disk."""
    return dict(_read(resources.files("saltern.frontends.http") / "console", ""))


def _read(folder: Traversable, prefix: str) -> Iterator[tuple[str, _File]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        elif media_type := _MEDIA_TYPES.get(entry.name.rpartition(".")[2]):
            content = entry.read_bytes()
            etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
            yield prefix + entry.name, _File(content, media_type, etag)
