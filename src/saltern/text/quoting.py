"""Keeps a caller's text from turning into special tokens when a template renders it.

Before rendering, a random mark goes after the first character of anything in the caller's text
that spells a special token, or could once more text follows. After rendering, the marks come out,
and a special token that covers a marked character is encoded as ordinary text.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

import tokenizers
from tokenizers import AddedToken


def new_mark() -> str:
    """Digits pass through a template's JSON escaping, trimming and case changes as they are."""
    return str(10**20 + secrets.randbelow(10**20))


class Quoter:
    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        added = pipeline.get_added_tokens_decoder()
        special = {token.content: index for index, token in added.items() if token.special}
        self._special = re.compile(_any_of(special, cut="") if special else "(?!)")
        started = _any_of(special, cut=r"\s*+\Z") if special else "(?!)"
        self._first_character = re.compile(f"(?={started}).", re.DOTALL)

        # A twin pipeline that shares the model, and knows each special token by a secret name
        # only. Encoding the pieces between tokens one by one would not do: SentencePiece treats
        # the start of a text differently, and a token may swallow the spaces around it.
        secret = new_mark()
        self._names = {text: f"\ue000{secret}.{index}\ue000" for text, index in special.items()}
        renamed = {
            index: AddedToken(
                self._names[token.content],
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            if token.special
            else token
            for index, token in sorted(added.items())
        }
        self._twin = tokenizers.Tokenizer(pipeline.model)
        self._twin.normalizer = pipeline.normalizer
        self._twin.pre_tokenizer = pipeline.pre_tokenizer
        self._twin.add_tokens(list(renamed.values()))
        self._real_ids = _spelled_out(pipeline, special) | {
            self._twin.token_to_id(token.content): [index] for index, token in renamed.items()
        }

    def quote(self, text: str, mark: str) -> str:
        return self._first_character.sub(lambda found: found[0] + mark, text)

    def encode(self, rendered: str, mark: str) -> list[int] | None:
        """Return None if nothing quoted spells a special token, so that plain encoding is right."""
        pieces = rendered.split(mark)
        marked = [end - 1 for end in accumulate(map(len, pieces[:-1]))]
        quoted = False

        def rename(token: re.Match[str]) -> str:
            nonlocal quoted
            if bisect_left(marked, token.start()) == bisect_left(marked, token.end()):
                return self._names[token[0]]
            quoted = True
            return token[0]

        text = self._special.sub(rename, "".join(pieces))
        if not quoted:
            return None
        tokens = self._twin.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [real for token in tokens for real in self._real_ids.get(token, (token,))]


def _spelled_out(pipeline: tokenizers.Tokenizer, special: Iterable[str]) -> dict[int, list[int]]:
    """Each special token that merges could build from text, with the ids of its characters."""
    model = pipeline.model
    unknown = model.unk_token if isinstance(model, tokenizers.models.BPE) else "<unk>"
    return {
        index: [token.id for character in text for token in model.tokenize(character)]
        for text in special
        if text != unknown and (index := model.token_to_id(text)) is not None
    }


def _any_of(words: Iterable[str], *, cut: str) -> str:
    """A pattern for the longest of `words`, or for the start of one if `cut` matches after it.

    It is shaped as a trie, so that a thousand reserved tokens cost no more than a few.
    """

    def branches(tails: Sequence[str]) -> list[str]:
        return [
            re.escape(first) + rest([tail[1:] for tail in group])
            for first, group in groupby(tails, key=lambda tail: tail[:1])
            if first
        ]

    def rest(tails: Sequence[str]) -> str:
        ending = [""] if "" in tails else [cut] if cut else []
        options = branches(tails) + ending
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return "|".join(branches(sorted(words)))
