"""Cuts one call of `LLM.chat` into waves, so that a folder of photos need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator

from saltern.frontends.served import Job


def in_waves(makers: Iterable[Callable[[], Job]], most_tile_bytes: int) -> Iterator[list[Job]]:
    """Every job is made, and so checked, before the first wave.

    Those of later waves that hold tiles are dropped, and made again when their turn comes.
    """
    waves: list[list[Job | Callable[[], Job]]] = [[]]
    wave_bytes = 0
    for make in makers:
        job = make()
        size_bytes = sum(len(tile.data) for each in job.request.media for tile in each.tiles)
        if wave_bytes and wave_bytes + size_bytes > most_tile_bytes:
            waves.append([])
            wave_bytes = 0
        wave_bytes += size_bytes
        waves[-1].append(make if size_bytes and len(waves) > 1 else job)
    while waves:
        yield [each if isinstance(each, Job) else each() for each in waves.pop(0)]
