"""What the routes share for images and video: two fields, LMDeploy's, and where the work runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fastapi import Request

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_TOKENIZED
from saltern.frontends.http.wire.body import Body
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.streams import while_connected
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.prompts.truncation import Truncation
from saltern.frontends.served import ServedModel
from saltern.text.vision.parts import MediaPart, names_media, read_part

T = TypeVar("T")


class MediaFields(Body):
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


class ImageDataFields(MediaFields):
    """LMDeploy's way to send images with a prompt that has their placeholders."""

    image_data: str | dict[str, Any] | list[Any] | None = None

    def with_images(
        self,
        prompt: str | list[int],
        model: ServedModel,
        param: str,
        truncation: Truncation | None = None,
        **options: Any,
    ) -> Prompt:
        given = self.image_data
        items = {"image_data": given}
        if isinstance(given, list):
            items = {f"image_data[{index}]": item for index, item in enumerate(given)}
        parts: list[MediaPart] = [
            read_part({"type": "image_url", "image_url": item}, where)
            for where, item in items.items()
        ]
        whole = model.media_prompt(
            prompt,
            parts,
            param=param,
            max_tokens=None if truncation is None else MAX_TOKENIZED,
            mm_processor_kwargs=self.mm_processor_kwargs,
            media_io_kwargs=self.media_io_kwargs,
            **options,
        )
        return whole if truncation is None else whole.truncated(truncation)

    def refuse_image_data(self) -> None:
        if self.image_data:
            message = "image_data needs input_ids: in messages, an image is a part of the content"
            raise InvalidRequest(message, param="image_data")


async def prepared(
    request: Request,
    intake: Intake,
    model: ServedModel,
    body: Body,
    size_bytes: int,
    work: Callable[[ServedModel], T],
) -> T:
    """Make the prompt of a body. One with media may wait for a URL, so it has other threads."""
    workers, fields = intake.workers_of(request), vars(body)
    if model.vision is None or not await workers.run(size_bytes, partial(_holds_media, fields)):
        return await workers.run(size_bytes, partial(work, model))
    private = model.within(workers.tenant, fields.get("cache_salt"), intake.media_of(request))
    return await while_connected(request.receive, model.reader.run(partial(work, private)))


def _holds_media(fields: Mapping[str, Any]) -> bool:
    pending = [fields.get(name) for name in ("messages", "messages_to_retain", "input", "system")]
    while pending:
        item = pending.pop()
        if names_media(item):
            return True
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return bool(fields.get("image_data"))
