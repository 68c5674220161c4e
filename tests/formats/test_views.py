"""A view reads what the same slice of the whole tensor holds."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from saltern.contracts.errors import ModelError
from saltern.formats.safetensors import read_tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_views_compose(tmp_path, dtype):
    stored = torch.randn(3, 6, 10, generator=torch.Generator().manual_seed(0)).to(dtype)
    save_file({"stack": stored}, path := tmp_path / "model.safetensors")
    stack, values = read_tensors(path)["stack"], stored.float().numpy()
    views = [
        (stack.entry(1).rows(2, 5), values[1, 2:5]),
        (stack.entry(2).rows(1, 6, 2).rows(1, 3), values[2, 3::2]),
        (stack.entry(0).entry(5).rows(1, 10, 2), values[0, 5, 1::2]),
        (stack.rows(0, 3, 2).entry(1), values[2]),
        (stack.entry(0).rows(0, 6, 3).transposed(), values[0, ::3].T),
        (stack.entry(2).transposed().rows(1, 10, 2), values[2].T[1::2]),
    ]
    for view, expected in views:
        assert view.shape == expected.shape
        np.testing.assert_array_equal(view.read(), expected)
        np.testing.assert_array_equal(view.read(1, 2), expected[1:2])
    assert len({view.name for view, _ in views}) == len(views)

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"ends inside tensor stack\[2\]\.T"):
        views[-1][0].read()
