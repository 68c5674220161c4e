"""Gives prompts the rows of their tiles, a step's worth ahead of what they have computed.

So a tile whose positions are cached is never encoded, and a prompt holds few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from saltern.backends.runner import Capacity, MediaEncoder
from saltern.contracts.tenancy import Namespace
from saltern.engine.media.recent import RecentRows, TileKey
from saltern.engine.media.tiles import Tiles
from saltern.engine.memory import RECENT_BYTES
from saltern.engine.sequence import Rows, Sequence

_FIRST_STAGE_S = 1.0

Announce = Callable[[Collection[Sequence], float], None]
"""Is told for whom a stage is about to run, and how long it should take."""


@dataclass(slots=True)
class _Job:
    key: TileKey
    data: bytes | None  # until the encoder has it


class Feed:
    """The engine's thread calls it. The encoder takes one tile at a time, from tenants by turns."""

    def __init__(
        self,
        encoder: MediaEncoder | None,
        capacity: Capacity,
        clock: Callable[[], float],
        *,
        caching: bool,
    ) -> None:
        self.encoder = encoder
        self._capacity = capacity
        self._clock = clock
        self._caching = caching
        self._last_tiles, self._other_tiles = RecentRows(RECENT_BYTES), RecentRows(RECENT_BYTES)
        self._waiting: list[Sequence] = []
        self._job: _Job | None = None
        self._turns = 0
        self._tenant_turns: dict[str | None, int] = {}  # when each last had a tile begun
        self._sequence_turns: dict[Sequence, int] = {}
        self._credit_s = 0.0
        self._stage_s = _FIRST_STAGE_S

    def awaited(self, sequence: Sequence) -> int | None:
        """The position of the first tile that has to be encoded before a prompt can go on."""
        if (tiles := sequence.group.tiles) is None:
            return None
        lacking = self._lacking(sequence, tiles)
        return tiles.starts[lacking[0]] if lacking else None

    def expect(self, waiting: list[Sequence], spare_s: float | None) -> None:
        """After a step, name the prompts that wait, and how long the next step can wait for them.

        With None no step ran. A stage that takes longer than was spare is made up for by steps.
        """
        self._waiting = waiting
        self._credit_s = 0.0 if spare_s is None else min(self._credit_s, 0.0) + spare_s
        if not waiting:
            self._job = None
            self._sequence_turns.clear()

    def advance(self, announce: Announce) -> None:
        """Before a step, run the stages that there is time for, up to the end of a tile."""
        if not self._waiting or self._credit_s < 0:
            return
        self._waiting = [each for each in self._waiting if each in each.group.running]
        wanted = {each: self._wanted(each) for each in self._waiting}
        if self._job is None or not any(self._job.key in keys for keys in wanted.values()):
            self._job = self._next_job(wanted)
        if (job := self._job) is None:
            return
        takers = [sequence for sequence, keys in wanted.items() if job.key in keys]
        while True:
            announce(takers, self._stage_s)
            if (rows := self._run_stage(job)) is not None:
                break
            if self._credit_s < self._stage_s / 2:
                return
        self._job = None
        for sequence in takers:
            for index in wanted[sequence][job.key]:
                self._give(sequence, index, rows)

    def drop(self, namespace: Namespace | None = None) -> None:
        """Forget all rows that no prompt holds, or those of one namespace."""
        self._last_tiles.drop(namespace)
        self._other_tiles.drop(namespace)

    def start_afresh(self, encoder: MediaEncoder | None) -> None:
        """The encoder is another, or is about to lose its memory. No request is running."""
        self.encoder, self._job = encoder, None
        self.drop()

    def _run_stage(self, job: _Job) -> Rows | None:
        assert self.encoder is not None
        started_s = self._clock()
        if job.data is not None:
            self.encoder.begin(job.data)
            job.data = None
        rows = self.encoder.advance()
        took_s = max(self._clock() - started_s, 1e-9)
        self._credit_s -= took_s
        self._stage_s = max(took_s, self._stage_s / 2)  # stages differ, so follow the slower ones
        return rows

    def _lacking(self, sequence: Sequence, tiles: Tiles) -> list[int]:
        """The tiles that its next step could reach, but for those that it has or can find."""
        group, start, lacking = sequence.group, sequence.computed, []
        for index in tiles.within(start, start + self._capacity.max_rows):
            if index in sequence.rows:
                continue
            rows, key = None, (group.namespace, tiles.hashes[index])
            if not group.request.bypass_prefix_cache or group.forked:
                rows = self._last_tiles.find(key)
                rows = self._other_tiles.find(key) if rows is None else rows
            if rows is None:
                lacking.append(index)
            else:
                self._give(sequence, index, rows)
        return lacking

    def _wanted(self, sequence: Sequence) -> dict[TileKey, list[int]]:
        tiles, wanted = _tiles(sequence), dict[TileKey, list[int]]()
        for index in self._lacking(sequence, tiles):
            wanted.setdefault((sequence.group.namespace, tiles.hashes[index]), []).append(index)
        return wanted

    def _next_job(self, wanted: dict[Sequence, dict[TileKey, list[int]]]) -> _Job | None:
        """Whoever has waited longest since its last tile goes first: a tenant, then a prompt."""
        tenants = {each: each.group.namespace.tenant for each in wanted}
        self._tenant_turns = {
            t: self._tenant_turns.get(t, self._turns - 1) for t in tenants.values()
        }
        self._sequence_turns = {each: self._sequence_turns.get(each, 0) for each in wanted}
        sequence = min(
            filter(wanted.__getitem__, wanted),
            key=lambda each: (self._tenant_turns[tenants[each]], self._sequence_turns[each]),
            default=None,
        )
        if sequence is None:
            return None
        self._turns += 2  # so a newcomer goes before the last to have had a turn, and no other
        self._tenant_turns[tenants[sequence]] = self._sequence_turns[sequence] = self._turns
        key, indices = next(iter(wanted[sequence].items()))
        return _Job(key, _tiles(sequence).data[indices[0]])

    def _give(self, sequence: Sequence, index: int, rows: Rows) -> None:
        sequence.rows[index] = rows
        group, tiles = sequence.group, _tiles(sequence)
        tenant = group.request.tenant
        if self._caching and (tenant is None or tenant.max_cache_share != 0):
            last = tiles.shares_block_with_sequel(index, self._capacity.block_size)
            recent = self._last_tiles if last else self._other_tiles
            recent.keep((group.namespace, tiles.hashes[index]), rows)


def _tiles(sequence: Sequence) -> Tiles:
    assert sequence.group.tiles is not None
    return sequence.group.tiles
