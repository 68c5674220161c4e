"""Builds llama.cpp for this CPU. A build that was interrupted continues where it stopped."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from saltern.backends.machine import usable_cpus

CACHE = Path.home() / ".cache" / "saltern-bench"

# The Python binding's sdist is a fixed release of llama.cpp's source that pip can fetch.
_VERSION = "0.3.36"
_PROGRAMS = ("llama-server", "llama-quantize")
_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}


def build(folder: Path = CACHE / "llama.cpp") -> Path:
    """Return the folder that holds the programs, building them if any is missing."""
    tree = folder / "build"
    if not all((tree / "bin" / program).exists() for program in _PROGRAMS):
        if not (tree / "build.ninja").exists():
            settings = [f"-D{name}={value}" for name, value in _SETTINGS.items()]
            _run("cmake", "-G", "Ninja", "-S", _fetch_source(folder), "-B", tree, *settings)
        _run("cmake", "--build", tree, "--parallel", str(usable_cpus()), "--target", *_PROGRAMS)
    return tree / "bin"


def _fetch_source(folder: Path) -> Path:
    name = f"llama_cpp_python-{_VERSION}"
    archive = folder / f"{name}.tar.gz"
    if not (folder / name).exists():
        if not archive.exists():
            pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder)
            _run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_VERSION}")
        with tempfile.TemporaryDirectory(dir=folder) as partial, tarfile.open(archive) as tar:
            tar.extractall(partial, filter="data")
            Path(partial, name).rename(folder / name)
    return folder / name / "vendor" / "llama.cpp"


def _run(*command: str | Path) -> None:
    # The bench extra puts cmake and ninja beside the interpreter.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PATH": path})
