"""Time constrained decoding against unconstrained, and a stream beside slow grammars."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any
from urllib.error import HTTPError

from benchmarks.shared.arguments import DEFAULT, common_parser, count, exit_with
from benchmarks.shared.contenders import Setup, saltern_command
from benchmarks.shared.process import Server, running
from benchmarks.shared.streams import complete, events, random_request
from saltern.launch.commands.bench.timing import BenchError

_NEW_TOKENS = 128
_BATCH = 16
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["baker", "sailor", "teacher"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "story"],
    "additionalProperties": False,
}
_SLOW: dict[str, dict[str, Any]] = {
    "a slow compile": {
        "json": {
            "type": "object",
            "properties": {f"p{i}": {"type": "string", "maxLength": i + 1} for i in range(2000)},
        }
    },
    "slow masks": {"grammar": "start: text\ntext: text text | /[a-z ]/"},
}
_serial = itertools.count()


def main() -> None:
    parser = common_parser("structured", __doc__, bits=[16])
    parser.add_argument("--rounds", type=count, default=5, help=DEFAULT)
    arguments = parser.parse_args()
    setup = Setup(model=arguments.model, threads=arguments.threads)
    for bits in arguments.bits:
        with running(saltern_command(setup, bits=bits)) as server:
            print(f"{setup.model}, {bits} bits", flush=True)
            for line in itertools.chain(_gaps(server), _speeds(server, arguments.rounds)):
                print(f"  {line}", flush=True)


def _new_schema() -> dict[str, Any]:
    """One that no server has compiled, and that is too long to be finished."""
    return {"title": f"People {next(_serial)}", "type": "array", "items": _PERSON, "minItems": 50}


def _bodies(streams: int, schema: Callable[[], object] | None) -> list[dict[str, Any]]:
    return [
        {
            "messages": [{"role": "user", "content": f"List the people of village {i} in JSON."}],
            "max_tokens": _NEW_TOKENS,
            "ignore_eos": True,  # with this, `complete` checks the count
            "temperature": 0,
            "structured_outputs": schema and {"json": schema()},
        }
        for i in range(streams)
    ]


def _speeds(server: Server, rounds: int) -> Iterator[str]:
    """Each round times both sides in turn. Every schema is new, so its compiling is included."""
    _wall_s(server, [{**body, "max_tokens": 1} for body in _bodies(_BATCH, None)])
    for streams, shared in ((1, True), (_BATCH, True), (_BATCH, False)):
        pairs = []
        for number in range(rounds):
            schema = partial(dict, _new_schema()) if shared else _new_schema
            sides = [_bodies(streams, None), _bodies(streams, schema)]
            order = -1 if number % 2 else 1
            pairs.append([_wall_s(server, bodies) for bodies in sides[::order]][::order])
        free, bound = (
            streams * _NEW_TOKENS / statistics.median(side) for side in zip(*pairs, strict=True)
        )
        ratios = sorted(free_s / bound_s for free_s, bound_s in pairs)
        yield (
            f"{streams} at once, {'one schema' if shared else 'a schema each'}: "
            f"{free:.1f} tokens/s free, {bound:.1f} constrained; "
            f"{statistics.median(ratios):.3f}x (rounds {ratios[0]:.3f} to {ratios[-1]:.3f})"
        )


def _wall_s(server: Server, bodies: list[dict[str, Any]]) -> float:
    with ThreadPoolExecutor(len(bodies)) as clients:
        started_s = time.perf_counter()
        list(clients.map(partial(complete, server), bodies))
        return time.perf_counter() - started_s


def _gaps(server: Server) -> Iterator[str]:
    complete(server, random_request(16, 4))
    yield _beside(server, "nothing", partial(time.sleep, 2))
    forms: dict[str, dict[str, Any]] = {"the server's first grammar": {"json": _PERSON}, **_SLOW}
    for name, form in forms.items():
        yield _beside(server, name, partial(_ask, server, form))


def _ask(server: Server, form: Mapping[str, Any]) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": 6, "structured_outputs": form}
    try:
        server.ask("/v1/completions", {**body, "temperature": 0})
    except HTTPError as error:
        raise BenchError(f"the grammar was refused: {error.read().decode()}") from None


def _beside(server: Server, name: str, work: Callable[[], None]) -> str:
    """The gaps in a plain stream, for as long as `work` takes."""
    with (
        closing(events(server, random_request(16, 4000))) as stream,
        ThreadPoolExecutor(1) as client,
    ):
        next(stream)
        arrivals_s = [time.perf_counter()]
        done = client.submit(work)
        while not done.done():
            if next(stream, None) is None:
                raise BenchError(f"the stream ended before {name} had")
            arrivals_s.append(time.perf_counter())
        done.result()
    gaps_ms = [1000 * (late - early) for early, late in itertools.pairwise(arrivals_s)]
    return (
        f"a stream beside {name} ({arrivals_s[-1] - arrivals_s[0]:.1f} s): gaps of "
        f"{statistics.mean(gaps_ms):.1f} ms on average, {max(gaps_ms):.1f} ms at most"
    )


if __name__ == "__main__":
    exit_with(main)
