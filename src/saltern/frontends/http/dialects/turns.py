"""Gathers a history that comes as a run of blocks or items into chat messages."""

from dataclasses import dataclass, field
from typing import Any

from saltern.text.vision.parts import MediaPart

Piece = str | MediaPart


@dataclass(slots=True)
class Turn:
    role: str
    pieces: list[Piece] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    answers: str | None = None  # the id of the call whose result this is

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": call_id, "type": "function", "function": function})

    def message(self) -> dict[str, Any]:
        """Pieces become the parts of a chat message, so the prompt is the same."""
        extras = {
            "reasoning_content": "\n".join(filter(None, self.reasoning)),
            "tool_calls": self.calls,
            "tool_call_id": self.answers,
        }
        given = {name: value for name, value in extras.items() if value}
        content = self.pieces[0] if list(map(type, self.pieces)) == [str] else self.pieces
        return {"role": self.role, "content": content, **given}


def open_turn(turns: list[Turn], role: str) -> Turn:
    """The last turn if it has this role, and else a new one."""
    if not turns or turns[-1].role != role:
        turns.append(Turn(role))
    return turns[-1]
