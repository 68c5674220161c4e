"""Where the peers and their models are kept, and how the commands that make them are run."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from saltern.formats.hub import find_model
from saltern.launch.commands.bench.timing import BenchError

CACHE = Path.home() / ".cache" / "saltern-bench"


def model_key(model: str) -> str:
    """A name for files made from a model. It changes when the weights do."""
    sources = sorted(find_model(model).absolute().glob("*.safetensors"))
    identity = repr([(str(source), source.stat().st_mtime_ns) for source in sources])
    return f"{Path(model).name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def run(*command: str | Path, variables: Mapping[str, str] | None = None) -> None:
    # The bench extra puts cmake and ninja beside the interpreter.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    everything = {**os.environ, "PATH": path, **(variables or {})}
    if status := subprocess.run(command, stdout=sys.stderr, env=everything).returncode:
        raise BenchError(f"{' '.join(map(str, command))} ended with status {status}")


def environment(venv: Path, contents: str, fill: Callable[[Path], None]) -> Path:
    """Return a peer's interpreter, after calling `fill` with it unless it has these contents."""
    python, record = venv / "bin" / "python", venv / "installed.txt"
    if not record.exists() or record.read_text() != contents:
        run(sys.executable, "-m", "venv", venv)
        fill(python)
        record.write_text(contents)
    return python


def environment_with(name: str, packages: Sequence[str]) -> Path:
    """Return the interpreter of an environment that needs no more than one `pip install`."""
    install = ("-m", "pip", "install", "--quiet", *packages)
    return environment(CACHE / name, " ".join(packages), lambda python: run(python, *install))
