"""Every kernel compiles for an A100 and an H100, fits them, and is not compiled again later."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import triton

import saltern.backends.torch.triton as package
from tests.triton_kernels.compiling import MODELS, ROWS, launches, pretend


def launched_kernels():
    """The names of the package's kernels: the jitted functions that return nothing."""
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return {
        name
        for module in modules
        for name, value in vars(importlib.import_module(module.name)).items()
        if isinstance(value, triton.JITFunction) and value.signature.return_annotation is None
    }


def test_every_kernel_compiles_without_a_fault(tmp_path):
    """With no model named, the same command compiles every variant for eight of them."""
    command = [sys.executable, "-m", "tests.triton_kernels.compiling"]
    processes = [
        subprocess.Popen(
            [*command, capability, "llama-3-8b:4096", "gpt-oss-20b:16"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / capability)},
            stdout=subprocess.PIPE,
        )
        for capability in ("80", "90")
    ]
    outputs = [process.communicate()[0] for process in processes]

    for process, output in zip(processes, outputs, strict=True):
        reports = [json.loads(line) for line in output.splitlines()]
        assert [report for report in reports if report["faults"]] == []
        assert {report["kernel"] for report in reports} == launched_kernels()
        assert process.returncode == 0


def test_the_warm_up_reaches_every_variant(monkeypatch):
    def variants(shape, steps):
        keys = set()

        def note(*, fn, key, **details):
            keys.add((fn.name, key))
            return True  # and do not compile

        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
        launches(shape, steps)
        return keys

    steps = [
        (1, 1),
        (3, 2),
        (17, 17),
        (48, 16),
        (65, 1),
        (129, 129),
        (257, 1),
        (700, 256),
        (2049, 3),
    ]
    with pretend(90):
        for name in ("llama-3-8b", "gpt-oss-20b", "qwen3-30b-a3b"):
            warmed = variants(MODELS[name], [(rows, 1) for rows in ROWS])
            assert len(warmed) > 10
            assert variants(MODELS[name], steps) <= warmed
