"""Install OpenVINO GenAI in an environment of its own, and export a model for it.

The comparison does both when it needs them. Steps that have finished are not repeated.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.peers.installing import CACHE, environment, model_key, run
from benchmarks.peers.piped import OFFLINE
from saltern.contracts.errors import SalternError
from saltern.contracts.options import DEFAULT_MODEL
from saltern.formats.hub import find_model

FORMATS = {16: "fp16", 8: "int8", 4: "int4"}

_HOME = CACHE / "openvino"
_TORCH = "torch==2.13.0"
_PACKAGES = ("openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf==3.4.0")


def install() -> Path:
    """Return the folder that holds the environment's programs."""
    return environment(_HOME / "venv", " ".join([_TORCH, *_PACKAGES]), _fill).parent


def _fill(python: Path) -> None:
    pip = (python, "-m", "pip", "--quiet")
    run(*pip, "install", "--no-compile", _TORCH)  # first, or the exporter picks the newest
    run(*pip, "install", "--no-compile", _TORCH, *_PACKAGES)
    # Without the first, its users fall back to stubs. The second serves only vision models,
    # and does not import beside a CPU build of torch.
    run(*pip, "uninstall", "--yes", "openvino-telemetry", "torchvision")


def export(model: str, bits: int) -> Path:
    folder = _HOME / f"{model_key(model)}-{FORMATS[bits]}"
    if not folder.exists():
        exporter = install() / "optimum-cli"
        print(f"Exporting {model} to {folder}", file=sys.stderr)
        unfinished = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        run(
            *(exporter, "export", "openvino", "--model", find_model(model)),
            *("--task", "text-generation-with-past", "--weight-format", FORMATS[bits]),
            *(("--group-size", "64", "--ratio", "1.0") if bits == 4 else ()),
            unfinished,
            variables=OFFLINE,
        )
        unfinished.rename(folder)
    return folder


def worker_command(model: str, bits: int, threads: int) -> list[str]:
    worker = Path(__file__).with_name("openvino_worker.py")
    return [str(install() / "python"), "-P", str(worker), str(export(model, bits)), str(threads)]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers.openvino_peer", description=__doc__
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--bits", nargs="+", type=int, choices=list(FORMATS), default=list(FORMATS))
    arguments = parser.parse_args()
    for bits in arguments.bits:
        print(export(arguments.model, bits), flush=True)


if __name__ == "__main__":
    try:
        main()
    except SalternError as error:
        sys.exit(f"error: {error}")
