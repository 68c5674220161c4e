"""The engine's state for one request (a group) and for each of its choices (a sequence)."""

from __future__ import annotations

from array import array
from collections import deque

import numpy as np
import numpy.typing as npt

from saltern.backends.runner import Draw, Embedded
from saltern.contracts.block_extras import Extras, extras_of
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Delivered, Request, TokenScore
from saltern.engine.grammar.program import Cursor
from saltern.engine.grammar.wire import Mask
from saltern.engine.kv.hashing import block_hash, root_hash
from saltern.engine.kv.landing import Landing
from saltern.engine.media.tiles import Tiles
from saltern.engine.recording.rules import Rules
from saltern.engine.recording.stops import Output
from saltern.engine.scheduling.ngrams import Guesser, Phrases

Rows = npt.NDArray[np.float32]


class Group:
    """A request in the engine. It is known by identity, so equal request ids never collide.

    It starts as one sequence, which forks into `n` once the prompt is computed. One that
    is resumed in mid-answer starts with all its open choices, as if each had been preempted.
    """

    def __init__(self, request: Request, rules: Rules, tiles: Tiles | None = None) -> None:
        self.request = request
        self.rules = rules
        self.tiles = tiles
        self.marks = () if tiles is None else tiles.marks
        self.adapter_slot = 0  # as the runner knows its adapter
        self.namespace = request.namespace
        self.root_hash = root_hash(self.namespace)
        self.cached_tokens: int | None = None  # known once it has been admitted
        self.started_s = 0.0  # when that was
        self.prompt_scores: list[TokenScore] = []  # entry i scores prompt token i + 1
        self.session = request.kv_session  # until its pull begins
        resume = request.resume
        self.reported = resume is not None and resume.prompt_reported  # its PromptReport is out
        self.forked = self.reported  # whether each open choice has its sequence
        self.phrases = Phrases(0)  # of the prompt; empty until a choice first guesses
        self.first_mask: Mask | None = None  # of its grammar, unless that allows only ""
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        prompt = array("i", request.prompt)
        for choice, sent in enumerate(resume.choices if resume and self.forked else [Delivered()]):
            if not sent.finished:
                sequence = Sequence(self, choice, prompt + array("i", sent.tokens))
                sequence.output.skip(sent.tokens)
                sequence.suspect = resume is not None and resume.suspect
                self.waiting.append(sequence)

    @property
    def finished(self) -> bool:
        return not self.running and not self.waiting

    def extras(self, index: int, block_size: int) -> Extras | None:
        return extras_of(self.request.adapter, self.marks, index * block_size, block_size)


class Sequence:
    """One choice: the tokens known so far, of which the first `computed` are in `blocks`."""

    __slots__ = (
        "blocks",
        "choice",
        "computed",
        "cursor",
        "drafted",
        "group",
        "guesser",
        "hashes",
        "landing",
        "output",
        "rows",
        "sent_s",
        "steady",
        "suspect",
        "tokens",
        "window_blocks",
        "window_start",
    )

    def __init__(self, group: Group, choice: int, tokens: array[int]) -> None:
        self.group = group
        self.choice = choice
        self.tokens = tokens
        self.computed = 0
        self.blocks = array("i")
        self.window_blocks: array[int] | None = None  # beside `blocks`, if the model has windows
        self.window_start = 0  # the first of them that it holds; NO_BLOCK stands for those before
        self.hashes: list[bytes] = []  # of its first full blocks; they outlast a preemption
        self.rows: dict[int, Rows] = {}  # by tile, of those that it is about to compute
        self.output = Output(group.rules.stops, group.request.sampling, choice)
        self.steady = False  # whether it has had a step without prompts, and so has a usual gap
        self.drafted = 0  # the last this many tokens are guesses; none are, between steps
        self.guesser: Guesser | None = None
        self.cursor: Cursor | None = None  # its place in a grammar, once it has a token
        self.suspect = False  # of a crash: until it sends a delta, no other request runs beside it
        self.landing: Landing | None = None  # while its blocks arrive from a prefill engine
        self.sent_s: float | None = None  # when it last sent tokens

    @property
    def streaming(self) -> bool:
        """Whether it has begun to answer, and has only its latest token to compute."""
        return self.output.length > 0 and self.computed == len(self.tokens) - 1

    @property
    def sits_out(self) -> bool:
        """Whether it has to wait for a slow mask, or for a prefill engine's blocks."""
        return self.landing is not None or (self.cursor is not None and self.cursor.sits_out)

    @property
    def grammar_fault(self) -> InvalidRequest | None:
        grammar, reason = self.group.request.sampling.grammar, self.cursor and self.cursor.error
        if grammar is None or reason is None:
            return None
        message = f"{grammar.param} cannot be enforced after {self.output.length} tokens: {reason}"
        return InvalidRequest(message, param=grammar.param)

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""
        group = self.group
        if not group.forked and group.request.sampling.prompt_logprobs is not None:
            return len(group.prompt_scores)
        return len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the prefix cache, in memory or on disk."""
        group = self.group
        return 0 if group.request.bypass_prefix_cache and not group.forked else self.first_wanted

    @property
    def pullable(self) -> int:
        """How many of its first tokens may come from a prefill engine."""
        return min(self.first_wanted, len(self.group.request.prompt))

    def hash(self, index: int, block_size: int) -> bytes:
        """Return the hash of a full block, which covers the namespace and all tokens before."""
        while len(self.hashes) <= index:
            parent = self.hashes[-1] if self.hashes else self.group.root_hash
            start = len(self.hashes) * block_size
            extras = self.group.extras(len(self.hashes), block_size)
            self.hashes.append(block_hash(parent, self.tokens[start : start + block_size], extras))
        return self.hashes[index]

    def take_rows(self, start: int, stop: int) -> list[Embedded]:
        """Return the encoder's rows for a slice, and let go of the tiles that end in it."""
        if (tiles := self.group.tiles) is None:
            return []
        embedded = []
        for index in tiles.within(start, stop):
            first, rows = tiles.starts[index], self.rows[index]
            position = max(first, start)
            embedded.append(Embedded(position, rows[position - first : stop - first]))
            if first + tiles.tokens <= stop:
                del self.rows[index]
        return embedded

    def fork(self, choice: int) -> Sequence:
        """Return another choice at the same point. The caller adds it as a holder of the blocks."""
        twin = Sequence(self.group, choice, self.tokens[:])
        twin.computed, twin.blocks, twin.hashes = self.computed, self.blocks[:], self.hashes[:]
        twin.suspect = self.suspect
        return twin

    def may_draw(self, length: int) -> bool:
        """Tell whether its grammar, if it has one, has given a mask to follow `tokens[:length]`."""
        return self.group.request.sampling.grammar is None or self._mask(length) is not None

    def draw(self, row: int, length: int) -> Draw:
        """Ask for the token that follows `tokens[:length]`."""
        rules, request = self.group.rules, self.group.request
        prompt_length = len(request.prompt)
        early = length - prompt_length < request.sampling.min_tokens
        bias = rules.early_bias if early else rules.bias
        mask = rules.mask(self._mask(length))
        return Draw(
            row, request.sampling, self.choice, self.tokens, prompt_length, length, bias, mask
        )

    def _mask(self, length: int) -> Mask | None:
        return self.group.first_mask if self.cursor is None else self.cursor.mask(length)
