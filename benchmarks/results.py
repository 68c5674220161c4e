"""The timings of one comparison, and the tables made from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from benchmarks.contenders import OURS, Contender


@dataclass(slots=True)
class Results:
    contenders: Sequence[Contender]
    workloads: Sequence[str]
    best_s: dict[tuple[Contender, str], float] = field(default_factory=dict)

    def add(self, contender: Contender, workload: str, wall_s: float) -> None:
        key = (contender, workload)
        self.best_s[key] = min(wall_s, self.best_s.get(key, wall_s))

    def lags(self, contender: Contender, workload: str, factor: float) -> bool:
        """Whether a peer's setting took over `factor` times as long as that peer's best."""
        if contender.server == OURS or (contender, workload) not in self.best_s:
            return False
        best_s, _ = min(self._times({contender.server}, contender.bits, workload))
        return self.best_s[contender, workload] > factor * best_s

    def ratio_table(self) -> str:
        peers = {contender.server for contender in self.contenders} - {OURS}
        rows = []
        for bits in dict.fromkeys(contender.bits for contender in self.contenders):
            for workload in self.workloads:
                ours = self._times({OURS}, bits, workload)
                theirs = self._times(peers, bits, workload)
                if ours and theirs:
                    (ours_s, _), (theirs_s, winner) = min(ours), min(theirs)
                    figures = f"{ours_s:.2f}", f"{theirs_s:.2f}", f"{theirs_s / ours_s:.2f}x"
                    rows.append([workload, str(bits), *figures, winner])
        header = ["Workload", "Bits", f"{OURS}, s", "Best peer, s", "Speed-up", "Peer's setting"]
        return _markdown(header, rows) if rows else "No workload was timed on both sides."

    def time_table(self) -> str:
        rows = []
        for contender in self.contenders:
            times = (self.best_s.get((contender, workload)) for workload in self.workloads)
            rows.append([contender.name, *("failed" if s is None else f"{s:.2f}" for s in times)])
        return _markdown(["Wall time, s", *self.workloads], rows)

    def _times(self, servers: set[str], bits: int, workload: str) -> list[tuple[float, str]]:
        return [
            (wall_s, contender.name)
            for (contender, timed), wall_s in self.best_s.items()
            if contender.server in servers and contender.bits == bits and timed == workload
        ]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
