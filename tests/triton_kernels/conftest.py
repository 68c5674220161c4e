import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")


@pytest.fixture
def device(monkeypatch):
    """The GPU if there is one, and otherwise the CPU with Triton's interpreter.

    New tensors hold NaN, so that an element which no program writes is noticed.
    """
    from tests.triton_kernels.interpreting import interpret

    def poisoned(make):
        def made(*args, **options):
            tensor = make(*args, **options)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 99)

        return made

    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    torch.manual_seed(0)
    if torch.cuda.is_available():
        return torch.device("cuda")
    interpret(monkeypatch)
    return torch.device("cpu")
