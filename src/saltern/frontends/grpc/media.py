"""The images and videos of a GenerateRequest."""

from typing import Any

from google.protobuf import json_format

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_MEDIA_PARTS
from saltern.contracts.openengine import schema
from saltern.frontends.grpc.errors import Unsupported
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import ServedModel
from saltern.text.vision.parts import Kind, MediaPart

_KINDS: dict[int, Kind] = {
    schema.Modality.UNSPECIFIED: "image",
    schema.Modality.IMAGE: "image",
    schema.Modality.VIDEO: "video",
}


def read_media(message: schema.Message, model: ServedModel) -> Prompt:
    """Item `i` takes the place of the prompt's placeholder `i`. It blocks."""
    if (count := len(message.media)) > MAX_MEDIA_PARTS:
        text = f"media may hold at most {MAX_MEDIA_PARTS} items, got {count}"
        raise InvalidRequest(text, param="media")
    parts = [_part(item, f"media[{index}]", model) for index, item in enumerate(message.media)]
    param = message.WhichOneof("input")
    return model.media_prompt(
        message.prompt if param == "prompt" else message.token_ids.ids,
        parts,
        param=param,
        mm_processor_kwargs=_extra(message, "mm_processor_kwargs"),
        media_io_kwargs=_extra(message, "media_io_kwargs"),
    )


def _part(item: schema.Message, where: str, model: ServedModel) -> MediaPart:
    if model.vision is None or item.modality not in _KINDS:
        taken = ", ".join(model.modalities)
        raise Unsupported(where, f": its model takes only {taken}. Leave the item out")
    if (source := item.WhichOneof("source")) is None:
        raise InvalidRequest(f"{where} needs url, data_uri or raw_bytes", param="media")
    kind = _KINDS[item.modality]
    if item.modality == schema.Modality.UNSPECIFIED and item.mime_type.startswith("video/"):
        kind = "video"
    data = getattr(item, source)
    return MediaPart(modality=kind, source=data, where=where, uuid=item.uuid or None)


def _extra(message: schema.Message, name: str) -> object:
    if name not in message.extra:
        return None
    try:
        return _whole(json_format.MessageToDict(message.extra.fields[name]))
    except (ValueError, json_format.Error):
        raise InvalidRequest(f"extra.{name} must hold JSON data", param=name) from None


def _whole(value: Any) -> Any:
    """A Struct has no integers."""
    if isinstance(value, dict):
        return {name: _whole(item) for name, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value
