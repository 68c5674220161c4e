"""The checks that protect the layers and private names do fail on a violation."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETTINGS = (ROOT / "pyproject.toml").read_text()


def check(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


def write_package(package, layer, source):
    layers = tomllib.loads(SETTINGS)["tool"]["importlinter"]["contracts"][0]["layers"]
    protocols = ("frontends/http", "frontends/grpc", "frontends/dynamo")
    for name in sorted({*layers, *protocols, layer, "backends/torch"}):
        (package / name).mkdir(parents=True)
        (package / name / "__init__.py").touch()
    (package / "__init__.py").write_text(f"from {package.name}.launch import LLM\n")
    (package / "backends/torch/__init__.py").write_text("import torch, triton\n")
    (package / layer / "suspect.py").write_text(source)


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("from saltern.text import public\npublic.name", True),
        ("def peek(llm):\n    return llm._engine", False),
        ("def peek(llm):\n    return llm._engine  # noqa: SLF001", False),
        ("# ruff: noqa\ndef peek(llm):\n    return llm._engine", False),
        ("# ruff: disable[SLF001]\ndef peek(llm):\n    return llm._engine", False),
        ("def peek(llm):\n    return getattr(llm, '_engine')  # noqa", False),
        ("from saltern.text import _secret  # noqa\n_secret()", False),
        ("from ..text import _secret\n_secret()", False),
    ],
)
def test_private_access_has_no_exceptions(tmp_path, source, allowed):
    write_package(tmp_path / "src" / "saltern", "frontends", source)
    (tmp_path / "ruff.toml").write_text('[lint.per-file-ignores]\n"*" = ["ALL"]\n')

    result = check([ROOT / ".ci" / "private-access", "."], tmp_path)

    assert result.returncode == (0 if allowed else 1), result.stderr
    assert ("suspect.py" in result.stdout) != allowed


@pytest.mark.parametrize(
    ("layer", "source", "allowed"),
    [
        ("frontends", "import sample.text", True),
        ("frontends", "def late():\n    import sample.engine", False),
        ("frontends", "import sample.backends", False),
        ("frontends", "from sample import LLM", False),
        ("frontends/grpc", "import sample.frontends.http", False),
        ("text", "import sample.models", False),
        ("contracts", "import sample.formats", False),
        ("engine", "import sample.text", False),
        ("models", "import torch", False),
        ("backends", "import triton", False),
        ("backends/torch", "import torch", True),
        ("launch", "import transformers", False),
        ("unlisted", "", False),
    ],
)
def test_layers_are_enforced(tmp_path, layer, source, allowed):
    # Under another name, since the installed package would be found first.
    write_package(tmp_path / "sample", layer, source)
    (tmp_path / "pyproject.toml").write_text(SETTINGS.replace('"saltern', '"sample'))

    result = check(["lint-imports", "--no-cache"], tmp_path)

    assert result.returncode == (0 if allowed else 1), result.stdout
    assert ("BROKEN" in result.stdout) != allowed
