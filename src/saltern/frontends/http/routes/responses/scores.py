"""Finds the logprobs of the answer's text among those of all that the model wrote."""

from collections import deque
from typing import Any

Entry = dict[str, Any]  # one token in chat's spelling, whose `bytes` are what it added to the text


class Scores:
    """A parser drops markup and holds text back, so its events do not come with their tokens."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._cursor = 0  # where the last event ended
        self._unclaimed: deque[tuple[int, int, Entry]] = deque()  # with their starts and ends

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            start = len(self._text)
            self._text.extend(entry["bytes"])
            if entry["bytes"]:
                self._unclaimed.append((start, len(self._text), entry))

    def claim(self, text: str) -> list[Entry]:
        """The tokens that spell the next event. One that two events share goes to the first."""
        data = text.encode()
        start = self._find(data)
        if start < 0:  # the parser has rewritten it, or it stands for bytes that are not UTF-8
            return self._take(0, len(self._text)) if "\ufffd" in text else []
        return self._take(start, start + len(data))

    def _find(self, data: bytes) -> int:
        """A short piece also occurs inside markup, so the start of a token is likelier."""
        starts = (self._cursor, *(start for start, _, _ in self._unclaimed))
        at_token = next((start for start in starts if self._text.startswith(data, start)), None)
        return self._text.find(data, self._cursor) if at_token is None else at_token

    def _take(self, start: int, end: int) -> list[Entry]:
        self._cursor, entries = end, []
        while self._unclaimed and self._unclaimed[0][0] < end:
            _, token_end, entry = self._unclaimed.popleft()
            if token_end > start:
                entries.append(entry)
        return entries
