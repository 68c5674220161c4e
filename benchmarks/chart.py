"""Draw the speed-ups in a results file as an SVG, with a panel for each setup's last run."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from benchmarks.shared.arguments import DEFAULT, exit_with
from benchmarks.shared.contenders import CONTENDERS
from benchmarks.shared.results import DEFAULT_FILE, Results, latest_runs
from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import WORKLOADS

# Middle tones on no background, so that one file serves light and dark pages.
_INK = "#737d89"
_COLOURS = {16: "#3b82d6", 8: "#1f9e89", 4: "#d9822b"}
_WIDTH, _MARGIN, _LEGEND, _PANEL, _TALLEST, _BAR = 720, 36, 32, 220, 140, 36


def draw(runs: Sequence[Results]) -> str:
    panels = [(results.title, bars) for results in runs if (bars := _speed_ups(results))]
    if not panels:
        raise BenchError("No workload was timed on both sides.")
    unit = _TALLEST / max(1, *(max(bars.values()) for _, bars in panels))
    height = _LEGEND + _PANEL * len(panels)
    heading = "Speed-up over the fastest peer (higher is better)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{_INK}">',
        f"<title>{heading}</title>",
        f'<text x="0" y="18" font-size="15" font-weight="bold">{heading}</text>',
    ]
    for place, (bits, colour) in enumerate(_COLOURS.items()):
        x = _WIDTH - 76 * (len(_COLOURS) - place)
        parts += [_box(x, 7, 12, 12, colour), _text(x + 17, 18, f"{bits} bits", "start")]
    for place, (title, bars) in enumerate(panels):
        parts += _panel(title, bars, _LEGEND + _PANEL * place, unit)
    return "\n".join([*parts, "</svg>\n"])


def _speed_ups(results: Results) -> dict[tuple[str, int], float]:
    return {
        (workload, bits): race.speed_up
        for workload in WORKLOADS
        for bits in _COLOURS
        if (race := results.race(CONTENDERS, bits, workload))
    }


def _panel(
    title: str, bars: Mapping[tuple[str, int], float], top: float, unit: float
) -> Iterator[str]:
    floor, pitch = top + _PANEL - 34, (_WIDTH - _MARGIN) / len(WORKLOADS)
    yield _text(0, top + 16, title, "start")
    yield _text(_MARGIN - 8, floor - unit + 4, "1x", "end")
    yield f'<path d="M{_MARGIN} {floor - unit:.1f}H{_WIDTH}" stroke="{_INK}" stroke-dasharray="4"/>'
    for group, workload in enumerate(WORKLOADS):
        middle = _MARGIN + pitch * (group + 0.5)
        yield _text(middle, floor + 18, workload, "middle")
        for place, (bits, colour) in enumerate(_COLOURS.items()):
            if speed_up := bars.get((workload, bits)):
                x, height = middle + (_BAR + 2) * (place - 1), speed_up * unit
                yield _box(x - _BAR / 2, floor - height, _BAR, height, colour)
                # A loss is labelled above the dashed line, clear of it.
                yield _text(x, floor - max(height, unit) - 5, f"{speed_up:.2f}", "middle")


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width}" height="{height:.1f}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("svg", type=Path, help="the file to write")
    parser.add_argument("--results", type=Path, default=DEFAULT_FILE, help=DEFAULT)
    parser.add_argument("--models", nargs="+", help="draw only these (default: all)")
    parser.add_argument("--avx2", action="store_true", help="draw the AVX2 runs instead")
    arguments = parser.parse_args()
    runs = [
        results
        for results in latest_runs(arguments.results).values()
        if results.setup.avx2 == arguments.avx2
        and (not arguments.models or results.setup.model in arguments.models)
    ]
    arguments.svg.write_text(draw(runs))


if __name__ == "__main__":
    exit_with(main, OSError)
