"""Carries the places of a conversation's media through a chat template.

Each part becomes a slot in its message's text: a random mark and the part's number. So messages
can be merged and quoted as plain strings, and no text of a caller's can stand for an image.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from saltern.text.quoting import new_mark
from saltern.text.vision.parts import MediaPart, names_media, read_part

_DIGITS = 9


class Slots:
    """Serves one conversation."""

    def __init__(self) -> None:
        self.parts: list[MediaPart] = []
        self._mark = new_mark()

    def lift(self, messages: Any) -> Any:
        """The messages, with slots for their media. What is malformed stays, to be refused later.

        As in transformers, nothing comes between the parts of a message.
        """
        if not isinstance(messages, list | tuple):
            return messages
        return [self._lifted(each, f"messages[{index}]") for index, each in enumerate(messages)]

    def as_parts(self, content: str) -> list[dict[str, str]]:
        """A message's text as the template of a vision model reads it."""
        parts = []
        for text, number in self._split(content):
            if text:
                parts.append({"type": "text", "text": text})
            if number is not None:
                if self.parts[number].modality == "image":
                    parts.append({"type": "image"})
                parts.append({"type": "text", "text": self._slot(number)})
        return parts or [{"type": "text", "text": ""}]

    def take_out(self, rendered: str, image_token: str) -> tuple[list[str], list[MediaPart]]:
        """The prompt's parts in its own order, and the texts around them."""
        texts, numbers, after = [], [], ""
        for text, number in self._split(rendered):
            text, after = after + text, ""
            if number is not None:
                numbers.append(number)
                before, printed, rest = text.rpartition(image_token)
                if printed and not rest.strip() and self.parts[number].modality == "image":
                    text, after = before, rest
            texts.append(text)
        if sorted(numbers) != list(range(len(self.parts))):
            lost = next(n for n in range(len(self.parts)) if numbers.count(n) != 1)
            raise self.parts[lost].refusal("would be left out or repeated by the chat template")
        return texts, [self.parts[number] for number in numbers]

    def _lifted(self, message: Any, where: str) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            return message
        pieces = [self._piece(part, f"{where}.content[{n}]") for n, part in enumerate(content)]
        plain = all(isinstance(piece, str) for piece in pieces)
        return {**message, "content": "".join(pieces) if plain else pieces}

    def _piece(self, part: Any, where: str) -> Any:
        if names_media(part):
            part = read_part(part, where)
        match part:
            case MediaPart():
                self.parts.append(part)
                return self._slot(len(self.parts) - 1)
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                return text
        return part

    def _slot(self, number: int) -> str:
        return f"{self._mark}{number:0{_DIGITS}}"

    def _split(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Each run of text, with the number of the slot that follows it."""
        before, *pieces = text.split(self._mark)
        for piece in pieces:
            digits = piece[:_DIGITS]
            if digits.isdecimal() and int(digits) < len(self.parts):  # a template may cut a text
                yield before, int(digits)
                before = piece[_DIGITS:]
            else:
                before += piece
        yield before, None


def first_part(messages: object) -> MediaPart | None:
    """The first image or video in these messages."""
    for index, message in enumerate(messages if isinstance(messages, Sequence) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for number, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, MediaPart):
                return part
            if names_media(part):
                return read_part(part, f"messages[{index}].content[{number}]")
    return None
