"""Receives the body of /update_weights: a safetensors file, or JSON that names a folder."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Annotated, Any

from fastapi import Request
from pydantic import AliasChoices, Field
from starlette.types import Message

from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.operating.management import GetUploadLimit
from saltern.frontends.http.wire.body import Body
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.served import ServedModel

_START_BYTES = 9  # a safetensors file has 8 of a length, and then a brace
_WRITE_BYTES = 2**20
_PICKLE_STARTS = (b"\x80", b"PK\x03\x04")  # the second is the archive that torch.save makes
_INSTEAD = 'Send a safetensors file as the body, or {"model_path": FOLDER}.'
_NO_PICKLE = f"a pickle, which can run code and is never loaded. {_INSTEAD}"


class FolderBody(Body):
    model_path: Annotated[
        str | None, Field(validation_alias=AliasChoices("model_path", "path", "folder"))
    ] = None
    serialized_named_tensors: Any = Field(default=None, repr=False)  # LMDeploy's; only refused
    drain_timeout: Any = None  # only refused

    def folder(self) -> str:
        if self.serialized_named_tensors is not None:
            name = "serialized_named_tensors"
            raise InvalidRequest(f"{name} holds {_NO_PICKLE}", param=name)
        if self.drain_timeout is not None:
            message = "drain_timeout goes in the query, as in /update_weights?drain_timeout=5"
            raise InvalidRequest(message, param="drain_timeout")
        if not self.model_path or not self.model_path.isprintable():
            message = f"model_path must be the path of a folder on the server. {_INSTEAD}"
            raise InvalidRequest(message, param="model_path")
        return str(Path(self.model_path).absolute())


@asynccontextmanager
async def weights_source(
    request: Request, model: ServedModel, intake: Intake
) -> AsyncIterator[tuple[str, int | None]]:
    """Yield the `path` and `inode` of an UpdateWeights. The content decides, not its label."""
    start, request = await _peek(request, intake)
    if start[4:8] == bytes(4) and start[8:9] == b"{":
        limit_bytes = await model.control.call(GetUploadLimit())
        with await _spooled(intake.stream(request, limit_bytes)) as file:
            yield f"/proc/{os.getpid()}/fd/{file.fileno()}", os.fstat(file.fileno()).st_ino
    elif start.startswith(_PICKLE_STARTS):
        raise InvalidRequest(f"the body is {_NO_PICKLE}")
    elif start and start.lstrip()[:1] in (b"{", b""):
        body, _ = await intake.read(request, FolderBody)
        yield body.folder(), None
    else:
        raise InvalidRequest(f"the body is neither safetensors nor a JSON object. {_INSTEAD}")


async def _peek(request: Request, intake: Intake) -> tuple[bytes, Request]:
    """The body's first bytes, and a request from which they can be read again."""
    start, more = b"", True
    while more and len(start) < _START_BYTES:
        chunk, more = await intake.next_chunk(request)
        start += chunk
    unread: list[Message] = [{"type": "http.request", "body": start, "more_body": more}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return start[:_START_BYTES], Request(request.scope, receive)


async def _spooled(chunks: AsyncIterator[bytes]) -> IO[bytes]:
    """The file has no name, so nothing is left of it however this process ends."""
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            pending = bytearray()
            async for chunk in chunks:
                pending += chunk
                if len(pending) >= _WRITE_BYTES:
                    await asyncio.to_thread(file.write, pending)
                    pending = bytearray()
            file.write(pending)
            file.flush()
        except BaseException:
            file.close()
            raise
    except OSError as error:
        raise EngineError(
            f"The body cannot be stored: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
    return file
