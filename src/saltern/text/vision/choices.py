"""How finely to cut images and sample video, as a server or a request asks for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_VIDEO_FRAMES

MAX_EDGE = 4096  # in pixels: transformers never makes an image larger
_MAX_FPS = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Choices:
    split: bool  # an image into tiles, beside the one that shows all of it
    longest_edge: int | None  # that a picture is first scaled to; None keeps its size
    most_frames: int
    fps: float | None  # None takes `most_frames` even of a short video

    def with_detail(self, detail: str) -> Self:
        return self if detail == "auto" else replace(self, split=detail == "high")

    def with_kwargs(self, mm_processor_kwargs: object, media_io_kwargs: object) -> Self:
        """The two fields of vLLM and LMDeploy. The processor's has the last word."""
        changes: dict[str, Any] = {}
        video = _known(media_io_kwargs, "media_io_kwargs", "video").get("video")
        where = "media_io_kwargs.video"
        changes |= _sampling(_known(video, where, "num_frames", "fps"), where)
        if "most_frames" in changes:
            changes.setdefault("fps", None)

        where = "mm_processor_kwargs"
        given = _known(
            mm_processor_kwargs, where, "do_image_splitting", "size", "num_frames", "fps"
        )
        changes |= _sampling(given, where)
        if "do_image_splitting" in given:
            changes["split"] = given["do_image_splitting"]
            if type(changes["split"]) is not bool:
                raise _invalid(f"{where}.do_image_splitting", "must be true or false")
        if size := _known(given.get("size"), f"{where}.size", "longest_edge"):
            name = f"{where}.size.longest_edge"
            changes["longest_edge"] = _count(size["longest_edge"], name, MAX_EDGE)
        return replace(self, **changes)


def _sampling(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if "num_frames" in given:
        changes["most_frames"] = _count(
            given["num_frames"], f"{where}.num_frames", MAX_VIDEO_FRAMES
        )
    if "fps" in given:
        changes["fps"] = fps = given["fps"]
        if type(fps) not in (int, float) or not 0 < fps <= _MAX_FPS:
            raise _invalid(f"{where}.fps", f"must be a number above 0, and at most {_MAX_FPS}")
    return changes


def _count(value: object, where: str, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        shown = f", got {value}" if type(value) is int and abs(value) < 2**64 else ""
        raise _invalid(where, f"must be a whole number from 1 to {most}{shown}")
    return value


def _known(value: object, where: str, *names: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise _invalid(where, "must be an object")
    given = {name: item for name, item in value.items() if item is not None}
    for name in given:
        if name not in names:
            rule = f"has {str(name)[:40]!a}, which is not supported: it takes {', '.join(names)}"
            raise _invalid(where, rule)
    return given


def _invalid(where: str, rule: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {rule}", param=where.partition(".")[0])
