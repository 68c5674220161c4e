"""An engine that writes a given text, for replies that a small model gives only by chance."""

import asyncio

from saltern.contracts.request import ACCEPTED, Delta, PromptReport, TokenScore

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def call(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


class Script:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def say(self, text, *, ending="stop", pause_s=0):
        """`ending` is a finish reason, or an error. The pause comes before and after the text."""
        self.tokens = self._tokenizer.encode(text, add_special_tokens=False)
        self._ending, self._pause_s = ending, pause_s

    async def generate(self, request):
        self.prompt = self._tokenizer.decode(request.prompt)
        self.grammar = request.sampling.grammar
        yield ACCEPTED
        await asyncio.sleep(self._pause_s)
        for token in self.tokens:
            yield Delta(
                choice=0,
                tokens=(token,),
                text=self._tokenizer.vocabulary.pieces[token],
                scores=(TokenScore(token, -1.0, 1, ((token, -1.0),)),),
                prompt=PromptReport(0),
            )
        await asyncio.sleep(self._pause_s)
        if isinstance(self._ending, Exception):
            raise self._ending
        yield Delta(choice=0, finish_reason=self._ending)
