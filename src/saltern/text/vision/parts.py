"""A caller's images and videos, as every dialect hands them over. Nothing is read or decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.media import UUID_RULE, is_uuid

Kind = Literal["image", "video"]

DETAILS = ("auto", "low", "high")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image"), "image"),
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaPart:
    modality: Kind
    source: Any = field(repr=False)  # what a MediaReader takes
    where: str  # in the request, in its dialect's words
    detail: str = "auto"
    uuid: str | None = None

    def __post_init__(self) -> None:
        if self.detail not in DETAILS:
            raise self.refusal("must have a detail of auto, low, high or original")
        if (self.modality, self.detail) == ("video", "high"):
            raise self.refusal("cannot have a detail of high, since frames are never split")
        if self.uuid is not None and not is_uuid(self.uuid):
            raise self.refusal(UUID_RULE)

    @property
    def noun(self) -> str:
        return "an image" if self.modality == "image" else "a video"

    def refusal(self, rule: str) -> InvalidRequest:
        return _invalid(self.where, rule)


def names_media(part: object) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return isinstance(kind, str) and kind in _KINDS


def read_part(part: Mapping[str, Any], where: str) -> MediaPart:
    """A part that `names_media`, as OpenAI's two APIs, vLLM or transformers write it."""
    modality = _KINDS[part["type"]]
    names = (f"{modality}_url", modality, "image_pil", "url", "path")
    given = [part[name] for name in names if part.get(name) is not None]
    if part.get("file_id") is not None:
        raise _invalid(where, "has a file_id, but this server stores no files: send a data URL")
    if len(given) > 1:
        raise _invalid(where, f"must have only one of {', '.join(names)}")
    inner = given[0] if given and isinstance(given[0], Mapping) else {"url": (given or [None])[0]}
    source = inner.get("url")
    if source is None or isinstance(source, Mapping | list | int | float):
        alone = ": a uuid never stands in for the file" if part.get("uuid") else ""
        raise _invalid(where, f"must have a URL or a data URL as its {modality}_url{alone}")
    detail = next(
        (each["detail"] for each in (inner, part) if each.get("detail") is not None), None
    )
    return MediaPart(
        modality=modality,
        source=source,
        where=where,
        detail="auto" if detail is None else "high" if detail == "original" else detail,
        uuid=part.get("uuid"),
    )


def _invalid(where: str, rule: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {rule}", param=where.partition("[")[0])
