"""Markdown tables, in the form in which docs/benchmarks.md takes them."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> str:
    return "\n".join(map(_line, [header, ["---"] * len(header), *rows]))


def print_header(*names: str) -> None:
    print(table(names), flush=True)


def print_row(*cells: object) -> None:
    """Rows are printed as they are measured, so that a run which fails later keeps them."""
    print(_line(cells), flush=True)


def _line(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
