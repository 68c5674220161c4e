"""Reads a person's messages, with line editing and the earlier ones under the arrow keys."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

_FENCE = '"""'


def typed_messages() -> Iterator[str]:
    """Ends at Ctrl-D. Ctrl-C drops what is typed, and gives an empty message."""
    editor: PromptSession[str] = PromptSession(
        [("bold", ">>> ")],
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_keys(),
        output=create_output(sys.stderr),  # standard output may be a file
    )
    while True:
        try:
            text = editor.prompt()
        except KeyboardInterrupt:
            text = ""
        except EOFError:
            return
        yield text.rstrip()[len(_FENCE) : -len(_FENCE)].strip("\n") if _fenced(text) else text


def _fenced(text: str) -> bool:
    return text.startswith(_FENCE) and text[len(_FENCE) :].rstrip().endswith(_FENCE)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_FENCE) and _FENCE not in buffer.text[len(_FENCE) :]:
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys
