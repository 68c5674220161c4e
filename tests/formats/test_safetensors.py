"""Our reader agrees with the safetensors library, and damage only ever gives a ModelError."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from saltern.contracts.errors import ModelError
from saltern.formats.safetensors import MAX_HEADER_BYTES, read_tensors
from saltern.formats.tensor import ITEM_BYTES

VALUES = torch.linspace(-3, 3, 24).reshape(6, 4)
TENSORS = {
    "bf16": VALUES.bfloat16(),
    "f16": VALUES.half(),
    "f32": VALUES.flatten(),
    "ids": torch.arange(5),
    "none": torch.zeros(0, 4),
}
FILE = save(TENSORS, metadata={"format": "pt"})
DATA_START = 8 + int.from_bytes(FILE[:8], "little")

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "F32", "I8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "model.safetensors"


def with_header(header: bytes) -> bytes:
    return len(header).to_bytes(8, "little") + header + FILE[DATA_START:]


def assert_refused_or_sound(path, data):
    path.write_bytes(data)
    try:
        tensors = read_tensors(path)
    except ModelError as error:
        assert str(path) in str(error)
        return
    for tensor in tensors.values():
        if tensor.dtype in ITEM_BYTES:
            size_bytes = math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]
            assert 8 < tensor.offset_bytes <= len(data) - size_bytes


def test_values_match_what_the_library_wrote(path):
    path.write_bytes(FILE)
    tensors = read_tensors(path)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        name: tuple(tensor.shape) for name, tensor in TENSORS.items()
    }
    for name in ("bf16", "f16", "f32"):
        np.testing.assert_array_equal(tensors[name].read(), TENSORS[name].float())
        np.testing.assert_array_equal(tensors[name].read(2, 5), TENSORS[name][2:5].float())


def test_a_cut_at_any_byte_is_reported_as_a_cut(path):
    for size in range(1, len(FILE)):
        path.write_bytes(FILE[:size])
        with pytest.raises(ModelError, match=f"cut short: it has {size:,} bytes"):
            read_tensors(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors file"),
        (bytes(4096), "not a safetensors file"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "header claims"),
        (FILE + b"xyz", "3 stray bytes"),
        (with_header(b'{"a":' * 100_000), "not valid JSON"),
        (with_header(b'{"a":' + b"9" * 5000 + b"}"), "not valid JSON"),
        (FILE.replace(b"[6,4]", b"[7,4]", 1), r"has shape \[7, 4\] but 48 bytes"),
        (FILE.replace(b"[0,40]", b"[8,48]"), "does not start where"),
    ],
    ids=["page", "zeros", "huge", "tail", "deep", "long number", "shape", "overlap"],
)
def test_the_cause_is_named(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ModelError, match=message):
        read_tensors(path)


@seeded
@given(edits=st.dictionaries(st.integers(0, DATA_START - 1), st.integers(0, 255), max_size=4))
def test_changed_header_bytes_never_crash(path, edits):
    assert_refused_or_sound(path, bytes(edits.get(at, byte) for at, byte in enumerate(FILE)))


@seeded
@given(
    name=st.sampled_from(sorted(TENSORS)),
    field=st.sampled_from(["dtype", "shape", "data_offsets", None]),
    value=json_values | st.lists(st.integers(-1, 300) | st.integers(), max_size=3),
)
def test_changed_header_fields_never_crash(path, name, field, value):
    header = json.loads(FILE[8:DATA_START])
    header[name] = header[name] | {field: value} if field else value
    assert_refused_or_sound(path, with_header(json.dumps(header).encode()))
