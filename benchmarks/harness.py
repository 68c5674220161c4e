"""Run lm-eval through a server and through transformers, and compare every answer."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peers.installing import run
from benchmarks.shared.arguments import SMALL_MODEL, exit_with, model_parser
from benchmarks.shared.process import running, serve_on_cpu
from benchmarks.shared.tables import print_header, print_row

TASKS = ("facts_choice", "facts_written")


def main() -> None:
    parser = model_parser("harness", __doc__, model=SMALL_MODEL)
    parser.add_argument("--lm-eval", default="lm-eval", help="its program; default: %(default)s")
    arguments = parser.parse_args()
    program, model = arguments.lm_eval, arguments.model
    with running(serve_on_cpu(model)) as server:
        settings = f"model={model},base_url={server.url}/v1/completions"
        ours = _evaluate(program, "local-completions", settings)
    theirs = _evaluate(program, "hf", f"pretrained={model},dtype=float32")
    if not _report(ours, theirs):
        sys.exit("error: the scores differ")


def _evaluate(program: str, backend: str, settings: str) -> dict[str, Any]:
    """Return the scores, and each task's responses in the order of its items."""
    with tempfile.TemporaryDirectory() as folder:
        run(
            *(program, "run", "--model", backend, "--model_args", settings, "--batch_size", "8"),
            *("--include_path", "benchmarks/harness_tasks", "--tasks", ",".join(TASKS)),
            *("--device", "cpu", "--log_samples", "--output_path", folder),
        )
        (results,) = Path(folder).rglob("results_*.json")
        found = {
            "scores": {
                f"{task} {name.partition(',')[0]}": score
                for task, scores in json.loads(results.read_text())["results"].items()
                for name, score in scores.items()
                if "," in name and "stderr" not in name
            }
        }
        return found | {task: _responses(Path(folder), task) for task in TASKS}


def _responses(folder: Path, task: str) -> list[Any]:
    (log,) = folder.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def _report(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    print_header("Score", "saltern", "transformers")
    for name, score in ours["scores"].items():
        print_row(name, f"{score:.4f}", f"{theirs['scores'][name]:.4f}")
    choices, texts = (list(zip(ours[task], theirs[task], strict=True)) for task in TASKS)
    gap = max(abs(float(one[0]) - float(other[0])) for one, other in choices)
    print(f"\nThe {len(choices)} log-likelihoods differ by at most {gap:.4f}.")
    print(f"{sum(one == other for one, other in texts)} of {len(texts)} generated texts are equal.")
    return bool(ours["scores"] == theirs["scores"])


if __name__ == "__main__":
    exit_with(main, FileNotFoundError)
