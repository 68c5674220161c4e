"""Learns what a template does with a conversation, by rendering it with tags in the text."""

from collections.abc import Callable, Sequence

from saltern.contracts.errors import InvalidRequest
from saltern.text.history import arrangements
from saltern.text.messages import Message
from saltern.text.quoting import new_mark

Render = Callable[[Sequence[Message]], str]
"""Raises InvalidRequest if the template refuses the messages."""


def arrange(messages: list[Message], render: Render, *, with_tools: bool) -> list[Message]:
    """Return the conversation in a form of which the template leaves no message out."""
    refusals = []
    for form in arrangements(messages, with_tools=with_tools):
        try:
            _check_all_shown(form, render, skipped=len(messages) - len(form))
        except InvalidRequest as error:
            refusals.append(error)
        else:
            return form
    raise refusals[-1]


def _check_all_shown(messages: Sequence[Message], render: Render, *, skipped: int) -> None:
    tag = new_mark()
    tagged = [
        {**message, "content": f"{message['content']}{tag}{index:09}"}
        if message["content"].strip()
        else message
        for index, message in enumerate(messages)
    ]
    try:
        text = render(tagged)
    except InvalidRequest as error:
        start, *rest = str(error).split(tag)
        reason = start + "".join(piece.lstrip("0123456789") for piece in rest)
        raise InvalidRequest(reason, param="messages") from None
    # No pattern holds the tag: each request would compile one, and leave it in `re`'s cache.
    shown = {piece[:9] for piece in text.split(tag)[1:]}
    for index, message in enumerate(messages):
        if f"{index:09}" not in shown and message["content"].strip():
            raise InvalidRequest(
                f"the chat template would leave out messages[{index and index + skipped}]: "
                f"it does not print the text of a {message['role']} message in that place",
                param="messages",
            )


def render_open(messages: Sequence[Message], render: Render) -> str:
    """Render up to the end of the last message's text, with nothing to close it."""
    tag = new_mark()
    last = {**messages[-1], "content": f"{messages[-1]['content']}{tag} "}
    text, found, after = render([*messages[:-1], last]).rpartition(tag)
    if not found:
        raise InvalidRequest(
            "the chat template does not print the last message, so it cannot be continued",
            param="continue_final_message",
        )
    return text if after.startswith(" ") else text.rstrip()  # trim only if the template does


def default_system(render: Render) -> str:
    """What stands in a system message's place when there is none."""
    tag, user = new_mark(), {"role": "user", "content": "?"}
    try:
        bare = render([user])
        given = render([{"role": "system", "content": tag}, user])
    except InvalidRequest:
        return ""
    before, found, after = given.partition(tag)
    same_frame = found and bare.startswith(before) and bare[len(before) :].endswith(after)
    return bare[len(before) : len(bare) - len(after)] if same_frame else ""
