"""The timings of a comparison: their file of JSON lines, and the tables made from them."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.peers.installing import CACHE
from benchmarks.shared.contenders import OURS, Contender, Setup
from benchmarks.shared.tables import table
from saltern.launch.commands.bench.timing import BenchError

DEFAULT_FILE = CACHE / "results.jsonl"


@dataclass(slots=True)
class Results:
    run: str  # when it began
    cpu: str
    setup: Setup
    # By contender and workload, then by round. None is a failure.
    walls_s: dict[tuple[str, str], dict[int, float | None]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        tier = ", AVX2 only" if self.setup.avx2 else ""
        return f"{self.setup.model} on {self.cpu}, {self.setup.threads} threads{tier}"

    def add(self, record: Mapping[str, Any]) -> None:
        """A new first round replaces every earlier timing of that contender and workload."""
        rounds = self.walls_s.setdefault((record["contender"], record["workload"]), {})
        if record["round"] == 1:
            rounds.clear()
        rounds[record["round"]] = record.get("wall_s")

    def save(self, record: Mapping[str, Any], path: Path) -> None:
        conditions = {"run": self.run, "cpu": self.cpu, **dataclasses.asdict(self.setup)}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as output:
            print(json.dumps({**conditions, **record}), file=output)

    def has(self, contender: Contender, workload: str, number: int) -> bool:
        return self.walls_s.get((contender.name, workload), {}).get(number) is not None

    def fastest(self, contenders: Iterable[Contender], workload: str) -> tuple[float, str] | None:
        """The best wall time among these, and whose it is."""
        timings = (
            (wall_s, contender.name)
            for contender in contenders
            for wall_s in self.walls_s.get((contender.name, workload), {}).values()
            if wall_s is not None
        )
        return min(timings, default=None)

    def race(self, contenders: Sequence[Contender], bits: int, workload: str) -> "Race | None":
        entrants = [each for each in contenders if each.bits == bits]
        ours = self.fastest((each for each in entrants if each.server == OURS), workload)
        theirs = self.fastest((each for each in entrants if each.server != OURS), workload)
        return Race(ours[0], *theirs) if ours and theirs else None

    def ratio_table(self, contenders: Sequence[Contender], workloads: Sequence[str]) -> str:
        rows = []
        for bits in dict.fromkeys(contender.bits for contender in contenders):
            for workload in workloads:
                if race := self.race(contenders, bits, workload):
                    figures = f"{race.ours_s:.2f}", f"{race.peer_s:.2f}", f"{race.speed_up:.2f}x"
                    rows.append([workload, str(bits), *figures, race.peer])
        header = ["Workload", "Bits", f"{OURS}, s", "Best peer, s", "Speed-up", "Peer's setting"]
        return table(header, rows) if rows else "No workload was timed on both sides."

    def time_table(self, contenders: Sequence[Contender], workloads: Sequence[str]) -> str:
        rows = [
            [contender.name, *(self._cell(contender, workload) for workload in workloads)]
            for contender in contenders
            if any((contender.name, workload) in self.walls_s for workload in workloads)
        ]
        return table(["Best wall time, s (runs)", *workloads], rows)

    def _cell(self, contender: Contender, workload: str) -> str:
        rounds = self.walls_s.get((contender.name, workload), {})
        if timed := [wall_s for wall_s in rounds.values() if wall_s is not None]:
            return f"{min(timed):.2f} ({len(timed)})"
        return "failed" if rounds else "not run"


@dataclass(frozen=True, slots=True)
class Race:
    """saltern against the fastest peer, on one workload at one precision."""

    ours_s: float
    peer_s: float
    peer: str

    @property
    def speed_up(self) -> float:
        return self.peer_s / self.ours_s


def latest_runs(path: Path) -> dict[tuple[str, Setup], Results]:
    """The file's last run for each CPU and setup."""
    runs: dict[tuple[str, Setup], Results] = {}
    try:
        for record in map(json.loads, path.read_text().splitlines()):
            avx2 = record.get("avx2", False)
            key = record["cpu"], Setup(model=record["model"], threads=record["threads"], avx2=avx2)
            if key not in runs or runs[key].run != record["run"]:
                runs[key] = Results(record["run"], *key)
            runs[key].add(record)
    except (OSError, ValueError, KeyError) as error:
        raise BenchError(f"No results can be read from {path}: {error!r}") from error
    return runs
