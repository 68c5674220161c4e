"""`./run` installs only when it must, and says what a machine lacks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a clone"
    (folder / "src" / "csrc").mkdir(parents=True)
    for name in ("run", "pyproject.toml", "CMakeLists.txt"):
        shutil.copy(ROOT / name, folder)
    return folder


def run(clone, *arguments, **variables):
    return subprocess.run(
        [clone / "run", *arguments], env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(("variable", "need"), [("PYTHON", "Python 3.11"), ("CC", "C compiler")])
def test_a_missing_tool_is_named(clone, variable, need):
    result = run(clone, "serve", **{variable: str(clone / "absent")})

    assert result.returncode == 1
    assert need in result.stderr


def test_only_a_change_to_the_build_reinstalls(clone):
    python = clone / ".venv" / "bin" / "python"  # prints its arguments instead of installing
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)

    def installs(*arguments):
        return "pip install" in run(clone, *arguments).stderr

    assert [installs("serve"), installs("serve")] == [True, False]
    assert [installs("test"), installs("test"), installs("doctor")] == [True, False, False]
    (clone / "src" / "module.py").touch()
    assert not installs("serve")
    for name in ("src/csrc/kernel.c", "CMakeLists.txt", "pyproject.toml"):
        (clone / name).write_text("changed")
        assert [installs("serve"), installs("serve")] == [True, False]
    assert run(clone, "doctor", "a model").stdout.endswith("-m saltern doctor a model\n")
    assert run(clone, "test", "-x").stdout == "-m pytest -x\n"
