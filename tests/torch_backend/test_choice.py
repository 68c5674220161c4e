"""`--backend` and `--device`: what is chosen, what is refused, and what a server then says."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from saltern import LLM
from saltern.backends import choice
from saltern.backends.choice import Choice, choose
from saltern.backends.torch import device
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions
from tests.launch.commands import saltern
from tests.tiny import make_tiny_encoder

INSTALL = 'pip install ".[torch]"'


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends to have, or to lack, each thing that the CUDA path needs."""

    def pretend(*, gpus=1, extra=True, build="13.0", starts=True, capability=(9, 0), lacks=None):
        for name in {"gcc", "Python.h"} - {lacks}:
            (tmp_path / name).touch(0o755)
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(device, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
        monkeypatch.setattr(choice, "count_gpus", lambda: gpus)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "The card")
        if not extra:
            monkeypatch.setitem(sys.modules, "torch", None)

    return pretend


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (0, {}, Choice("native", "cpu")),
        (0, {"backend": "torch"}, Choice("torch", "cpu")),
        (1, {}, Choice("torch", "cuda")),
        (1, {"device": "cuda"}, Choice("torch", "cuda")),
        (1, {"backend": "torch"}, Choice("torch", "cuda")),
        (1, {"backend": "native"}, Choice("native", "cpu")),
        (1, {"device": "cpu"}, Choice("native", "cpu")),
        (1, {"backend": "torch", "device": "cpu"}, Choice("torch", "cpu")),
        (
            1,
            {"quantization": "int8"},
            Choice("native", "cpu", "--quantization int8 needs the native backend"),
        ),
    ],
)
def test_auto_takes_a_gpu_when_there_is_one(machine, gpus, options, expected):
    machine(gpus=gpus)
    assert choose(EngineOptions(**options)) == expected


@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ({"gpus": 0}, "nvidia-smi"),
        ({"gpus": 0, "extra": False}, INSTALL),
        ({"extra": False}, INSTALL),
        ({"build": None}, "built without CUDA. Run pip"),
        ({"starts": False}, "Update the NVIDIA driver"),
        ({"capability": (7, 5)}, "capability 7.5, and the kernels need 8.0"),
        ({"lacks": "gcc"}, "Install gcc or clang"),
        ({"lacks": "Python.h"}, "python3-dev"),
    ],
)
def test_cuda_that_cannot_be_had_is_refused_with_the_remedy(machine, lack, remedy):
    machine(**lack)
    with pytest.raises(InvalidOption, match="--device cpu") as refusal:
        LLM("no/such-model", device="cuda")  # before the model is looked for
    assert remedy in str(refusal.value)
    fallback = choose(EngineOptions())
    assert (fallback.backend, fallback.device) == ("native", "cpu")
    assert (remedy in fallback.passed_over) if lack.get("gpus", 1) else not fallback.passed_over


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "torch"}, INSTALL),
        ({"backend": "native", "device": "cuda"}, "--device cuda needs --backend torch"),
        ({"backend": "torch", "quantization": "int4"}, "--quantization int4"),
        ({"device": "cuda", "arithmetic": "portable"}, "--arithmetic portable"),
    ],
)
def test_what_cannot_be_honoured_is_named(machine, options, named):
    machine(extra=False)
    with pytest.raises(InvalidOption) as refusal:
        LLM("no/such-model", **options)
    assert named in str(refusal.value)


def test_the_driver_is_asked_without_torch(tmp_path, tiny_model):
    source = (
        "int cuInit(int flags) { return 0; } int cuDeviceGetCount(int *n) { *n = 1; return 0; }"
    )
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    variables = os.environ | dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH"), str(tmp_path))
    result = saltern("doctor", tiny_model, env=variables)
    assert result.returncode == 0, result.stderr
    assert "native on cpu (the GPU is not used: the torch extra is missing" in result.stdout
    assert "Exactness      promised" in result.stdout


def test_an_encoder_takes_the_same_keywords(tmp_path):
    folder, rows = make_tiny_encoder(tmp_path, pooling="mean", normalize=True), []
    for backend in ("native", "torch"):
        with LLM(folder, backend=backend, device="cpu", threads=1) as llm:
            assert llm.served.info.backend == backend
            rows.append(llm.encode(["One", "Two and three"]))
    assert rows[1] == pytest.approx(rows[0], abs=2e-3)
