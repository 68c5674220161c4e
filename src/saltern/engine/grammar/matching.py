"""All use of llguidance's matcher. A mask depends only on the grammar and the tokens before it."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from saltern.engine.grammar.wire import Ask, Mask, Reply, Words

# Where the text is forced, llguidance would allow only the tokenizer's own spelling of it. There is
# no tokenizer here, and the model knows that spelling anyway. The last such line wins.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# The defaults suit a matcher inside a step. Here, time and memory have limits of their own.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    verbose_errors=False,
)
_SPECIAL_MARK = b"\xff"
_EXCERPT = re.compile(r"\n +\d+ \| .*|\n<non-verbose/>|^at 1\(8\): ", re.DOTALL)


class _Alphabet:
    """The vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, words: Words) -> None:
        # That byte is in no UTF-8 text, but byte-level vocabularies have a token for it.
        self.tokens = [b"" if _SPECIAL_MARK in piece else piece for piece in words.pieces]
        # Which tokens end an answer depends on the request, so llguidance gets one of its own,
        # in a word of the mask that is cut off.
        self.tokens += [b""] * (-len(self.tokens) % 32)
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<the end>")
        self.special_token_ids = [*words.special, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # see _OPTIONS


def build_trie(words: Words) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Alphabet(words)))


class Matchers:
    """One grammar, and each open choice's place in it."""

    def __init__(self, trie: LLTokenizer, lark: str) -> None:
        self._trie = trie
        self._source = json.dumps({"grammars": [{"lark_grammar": lark + _OPTIONS}]})
        self._nothing = bytes(trie.eos_token // 8)
        self._start = self._compile()
        self._cursors: dict[int, tuple[LLMatcher, list[int]]] = {}

    def opening(self) -> Reply:
        return self._reply(self._start.deep_copy())

    def answer(self, ask: Ask) -> Reply:
        matcher, tokens = self._cursors.get(ask.cursor) or (self._start.deep_copy(), [])
        if ask.draft:
            return self._look_ahead(matcher.deep_copy(), ask.draft)
        tokens += ask.tokens
        matcher.consume_tokens(ask.tokens)
        if (reply := self._reply(matcher)).error is not None:
            # Copies share one lexer, so it may be another choice that has exhausted it.
            self._start = self._compile()
            matcher = self._start.deep_copy()
            matcher.consume_tokens(tokens)
            reply = self._reply(matcher)
        self._cursors[ask.cursor] = matcher, tokens
        return reply

    def forget(self, cursor: int) -> None:
        self._cursors.pop(cursor, None)

    def _compile(self) -> LLMatcher:
        return LLMatcher(self._trie, self._source, log_level=0, limits=_LIMITS)

    def _look_ahead(self, matcher: LLMatcher, draft: list[int]) -> Reply:
        masks: list[Mask] = []
        for token in draft:
            if not matcher.try_consume_tokens([token]):
                break
            if not (following := self._reply(matcher).masks):
                break
            masks += following
        return Reply(masks)

    def _reply(self, matcher: LLMatcher) -> Reply:
        whole, size = matcher.compute_bitmask(), len(self._nothing)
        if (bits := whole[:size]) != self._nothing:  # a matcher that has failed allows only the end
            may_end = whole[size] != 0  # perhaps only a rule with stop="", and not the answer
            return Reply([Mask(bits, may_end and matcher.is_accepting())])
        error = matcher.get_error()
        if error.startswith("NoExtension") or not (error or matcher.is_accepting()):
            return Reply([], "it allows no token at this point, and is not complete")
        return Reply([], " ".join(_EXCERPT.sub("", error).split())[:300] if error else None)
