"""Text to token ids and back. Any number of threads may share a Tokenizer."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling_checks import check_token_ids
from saltern.contracts.unicode import well_formed
from saltern.formats.vocabulary import Vocabulary, build_vocabulary
from saltern.text.gguf_pipeline import rebuild_pipeline
from saltern.text.pipeline import load_pipeline, lower_first
from saltern.text.quoting import Quoter

_SAMPLE_CHARACTERS = 1 << 16


@dataclass(frozen=True, slots=True)
class TokenLimit:
    """The most tokens that an input may become, and what a refusal calls that number."""

    tokens: int
    name: str = "maximum context length"  # clients look for these words

    def check(self, count: int, *, param: str) -> None:
        if count > self.tokens:
            raise self.refusal(f"{count} tokens", param=param)

    def refusal(self, size: str, *, param: str) -> InvalidRequest:
        message = f"{param} is too long: {size} do not fit the {self.name} of {self.tokens} tokens"
        return InvalidRequest(message, param=param)


@dataclass(frozen=True, slots=True)
class Frame:
    """The special tokens around one text or a pair: runs of them and the texts take turns."""

    runs: Sequence[Sequence[int]]  # one more than the texts
    run_types: Sequence[bytes]  # the token types of each run
    text_types: Sequence[bytes]  # the one type of each text

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))


class Tokenizer:
    def __init__(self, source: Path, *, vocab_size: int, lower_case: bool = False) -> None:
        """`source` is a model's folder or its GGUF file."""
        # The only switch that the library has. Its thread pool would fight the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        if source.is_file():
            self._pipeline, named, tokens = rebuild_pipeline(source)
        else:
            self._pipeline, named = load_pipeline(source)
            tokens = self._pipeline.get_vocab(with_added_tokens=False)
        if lower_case:
            lower_first(self._pipeline)
        added = self._pipeline.get_added_tokens_decoder()
        decoder = self._pipeline.decoder
        self.named_tokens: Mapping[str, str] = named  # such as "eos_token", for chat templates
        self.vocabulary: Vocabulary = build_vocabulary(
            tokens=tokens,
            added={token.content: index for index, token in added.items()},
            special=frozenset(index for index, token in added.items() if token.special),
            decoder=None if decoder is None else json.loads(decoder.__getstate__()),
            size=vocab_size,
        )
        eos = self._pipeline.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.eos_token_id: int | None = eos if eos is not None and eos < vocab_size else None
        self.longest_token_bytes: int = max(map(len, self.vocabulary.pieces))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL, and the fast one also skips the offsets.
        encodings = self._pipeline.encode_batch_fast(
            [well_formed(text)], add_special_tokens=add_special_tokens
        )
        return list(encodings[0].ids)

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens, which a `frame` adds."""
        encodings = self._pipeline.encode_batch_fast(
            list(map(well_formed, texts)), add_special_tokens=False
        )
        return [encoding.ids for encoding in encodings]

    def frame(self, *, pair: bool) -> Frame:
        sample = self._pipeline.encode("a", "a" if pair else None)
        runs: list[list[int]] = [[]]
        run_types = [b""]
        text_types: list[bytes] = []
        for token, kind, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            if text is None:
                runs[-1].append(token)
                run_types[-1] += bytes([kind])
            elif text == len(text_types):
                runs.append([])
                run_types.append(b"")
                text_types.append(bytes([kind]))
        return Frame(runs, run_types, text_types)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Decode a whole text. Bytes that are not UTF-8 become U+FFFD."""
        vocabulary = self.vocabulary
        skipped = vocabulary.special if skip_special_tokens else frozenset()
        data = b"".join(
            vocabulary.pieces[token]
            for token in check_token_ids(tokens, len(vocabulary.pieces), param="tokens")
            if token not in skipped
        )
        if vocabulary.strips_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def quote(self, text: str, mark: str) -> str:
        """Mark what `encode_quoted` must keep as text. `mark` comes from `quoting.new_mark`."""
        return self._quoter.quote(text, mark)

    def encode_quoted(self, text: str, mark: str, *, add_special_tokens: bool) -> list[int]:
        tokens = self._quoter.encode(text, mark) if mark in text else None
        if tokens is None:
            return self.encode(text.replace(mark, ""), add_special_tokens=add_special_tokens)
        if not add_special_tokens:
            return tokens
        opening, closing = self.frame(pair=False).runs
        return [*opening, *tokens, *closing]

    def refuse_far_too_long(self, text: str, limit: TokenLimit, *, param: str) -> None:
        """Refuse a text that cannot be `limit` tokens or fewer, at a cost that `limit` bounds."""
        if len(text) <= max(limit.tokens, _SAMPLE_CHARACTERS):
            return
        if len(text) > limit.tokens * self.longest_token_bytes:
            raise limit.refusal(f"{len(text)} characters", param=param)
        count = 0
        for start in range(0, len(text), _SAMPLE_CHARACTERS):
            sample = text[start : start + _SAMPLE_CHARACTERS]
            count += len(self.encode(sample, add_special_tokens=False))
            if count > 2 * limit.tokens:  # ample slack, since a cut changes only a few tokens
                raise limit.refusal(f"{len(text)} characters", param=param)

    @cached_property
    def _quoter(self) -> Quoter:
        return Quoter(self._pipeline)
