"""`python -m benchmarks.gpu`, on the CPU."""

import pytest
import torch

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import speed
from benchmarks.gpu.checks import Finding
from saltern.backends.torch.packed import is_exact
from saltern.backends.torch.plain import PlainKernels
from saltern.contracts.errors import InvalidOption
from saltern.launch.commands.bench.workloads import WARM_UP


def run(model, capsys, *parts):
    words = ["--model", str(model), "--device", "cpu", "--threads", "1", "--rounds", "1"]
    status = gpu.main([*words, "--vllm", "none", "--parts", *parts])
    return status, capsys.readouterr().out


def test_it_checks_and_times(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(speed, "WORKLOADS", {"single": WARM_UP, "batch": WARM_UP})

    status, report = run(tiny_model, capsys, "answers", "exactness", "speed")

    assert "(no GPU)" in report and "stopped" not in report
    assert "answers   pass" in report and report.count("requests kept their bits") == 4
    assert "weights read for one token: 6.4 MB" in report
    assert "batch throughput over transformers" in report
    assert status == 0 or not is_exact(), report


def test_it_fails_kernels_that_are_wrong(tiny_model, capsys, monkeypatch):
    attend = PlainKernels.attend
    monkeypatch.setattr(PlainKernels, "attend", lambda *args: attend(*args) * 1.5)

    status, report = run(tiny_model, capsys, "answers")

    assert status == 1 and "answers   FAIL mean KL" in report


def test_a_part_that_raises_does_not_stop_the_next(tiny_model, capsys, monkeypatch):
    def uncompilable(subject):
        yield Finding("a kernel", "compiles")
        raise Exception("the next does not")

    monkeypatch.setattr(gpu, "check_answers", uncompilable)
    monkeypatch.setattr(gpu, "check_exactness", lambda subject: [Finding("bits", "kept", True)])

    status, report = run(tiny_model, capsys, "answers", "exactness")

    assert status == 1 and "FAIL answers stopped with Exception: the next does not" in report
    assert "exactness pass" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_names_the_remedy():
    with pytest.raises(InvalidOption, match="--device cpu"):
        gpu.main([])
