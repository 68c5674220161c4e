"""The slices of one forward pass, and what is left of its budget."""

from saltern.backends.runner import Capacity, Slice
from saltern.engine.scheduling.lane import slots_of
from saltern.engine.scheduling.timing import StepCost, Work
from saltern.engine.sequence import Sequence

_LEAST_SPARE = 0.25  # of a step's time, that the media encoder gets however long the step was


class Step:
    def __init__(self, capacity: Capacity, cost: StepCost) -> None:
        self.sequences: list[Sequence] = []
        self.slices: list[Slice] = []
        self.work = Work()
        self.blocked: list[Sequence] = []  # prompts that wait for the media encoder
        self.typical = True  # whether its time says what a row costs
        self._encoder_yields = True
        self._cost = cost
        self._max_rows = self._rows_left = capacity.max_rows
        self._steady = False  # whether any of its streams is
        self._wanted_left = capacity.max_wanted
        self._slots = slots_of(capacity)
        self._caught_up = True  # whether each slice of this turn reaches its last known token
        self._yielding = False

    @property
    def has_room(self) -> bool:
        return self._caught_up and self._rows_left > 0 and self._wanted_left > 0

    def begin_turn(self, *, yielding: bool) -> None:
        """Offer what is left to the prompts of the next tenant."""
        self._caught_up, self._yielding = True, yielding

    def block(self, sequence: Sequence) -> None:
        """Leave a prompt to the media encoder. No other of its tenant starts behind it."""
        self.blocked.append(sequence)
        self._caught_up = False
        self._encoder_yields &= self._yielding

    def spare_s(self, took_s: float) -> float:
        """Once it has run: how long the media encoder may hold up the next step."""
        if not self.work.stream_rows:
            return took_s
        pause_s = self._cost.pause_s(self.work, self._slots if self._encoder_yields else None)
        return max(pause_s - took_s, _LEAST_SPARE * took_s)

    def add(self, sequence: Sequence) -> Slice:
        """Give a sequence as much of the budget as it can use, and at least one row."""
        start = sequence.computed
        if sequence.streaming:
            stop, wanted = start + 1, 1
            self.work.stream_rows += 1
            self.work.stream_keys += start
            self._steady |= sequence.steady
        else:
            stop = self._prompt_stop(sequence)
            wanted = max(0, stop - sequence.first_wanted)
            self.work.prompt_rows += stop - start
            self.work.prompt_keys += (stop - start) * (start + stop - 1) // 2
            self._caught_up = stop == len(sequence.tokens)
        self._rows_left -= stop - start
        self._wanted_left -= wanted
        self.sequences.append(sequence)
        piece = Slice(sequence.tokens, sequence.blocks, start, stop, wanted, sequence.window_blocks)
        piece.adapter = sequence.group.adapter_slot
        if sequence.rows:
            piece.embedded = sequence.take_rows(start, stop)
        self.slices.append(piece)
        return piece

    def add_draft(self, index: int) -> None:
        """Lengthen a stream's slice by one row."""
        piece = self.slices[index]
        self.work.stream_rows += 1
        self.work.stream_keys += piece.stop
        piece.stop += 1
        piece.wanted += 1
        self._rows_left -= 1
        self._wanted_left -= 1

    def _prompt_stop(self, sequence: Sequence) -> int:
        start, rows, tiles = sequence.computed, self._rows_left, sequence.group.tiles
        # A burst of short prompts goes through in whole steps, which is fastest for all of them.
        if self._steady or (self.work.stream_rows and len(sequence.tokens) > self._max_rows):
            rows = min(rows, max(1, self._cost.prompt_rows(self.work, start)))
        if self._yielding:
            rows = min(rows, max(1, self._cost.yielding_rows(self.work, start, self._slots)))
        if tiles is not None and start < tiles.leading:  # they cost a fraction of other rows
            rows = min(self._rows_left, tiles.leading - start + rows)
            self.typical = False
        return min(len(sequence.tokens), start + rows, sequence.first_wanted + self._wanted_left)
