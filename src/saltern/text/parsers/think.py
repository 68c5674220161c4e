"""Reasoning between two tags at the start of a reply. The prompt may hold the first, or both."""

from saltern.text.parsers.events import Reasoning
from saltern.text.parsers.format import ThinkingFormat
from saltern.text.parsers.reply import Reply, Start
from saltern.text.parsers.rules import Rules

_INDENT = r"/[ \n\r\t]{0,8}/"  # the reader skips it, so it must not get round a budget


def _between(opener: str, closer: str) -> ThinkingFormat:
    def start(prompt_end: str, continued: str) -> Start:
        if continued.strip():
            is_open = continued.lstrip().startswith(opener) and closer not in continued
            return "thinking" if is_open else "answering"
        if prompt_end.rstrip().endswith(opener):
            return "thinking"
        return "answering" if prompt_end.rstrip().endswith(closer) else "fresh"

    async def read(reply: Reply) -> None:
        at = reply.expected.start
        if at == "thinking" or (at == "fresh" and await reply.accept(opener)):
            reply.drop()
            if await reply.copy_until(closer, kind=Reasoning):
                reply.drop()

    def grammar(rules: Rules) -> str:
        rest = rf"{rules.thought(closer)} /\n\n?/?"
        if rules.start == "fresh":
            return f"({rules.marker(opener, after=_INDENT if rules.budget else '')} {rest})?"
        return rest if rules.start == "thinking" else ""

    return ThinkingFormat(markers=(opener, closer), start=start, read=read, grammar=grammar)


THINK_TAGS = _between("<think>", "</think>")
MISTRAL_TAGS = _between("[THINK]", "[/THINK]")
