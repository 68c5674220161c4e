"""GGUF files are read as llama.cpp's own package reads them, and a bad one says what is wrong."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.errors import ModelError
from saltern.formats.blocks import BLOCK_TYPES
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.gguf.files import read_gguf
from saltern.formats.hub import find_model
from saltern.formats.tensor import ITEM_BYTES
from saltern.models.registry import build_model
from saltern.text.chat_files import load_chat_template
from saltern.text.tokenizer import Tokenizer
from tests.formats.samples.make import SAMPLES, SAMPLES_FOLDER
from tests.gguf_writing import gguf_name, row_order, write_gguf

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
SAMPLE = SAMPLES_FOLDER / "llama-Q8_0.gguf"


@pytest.fixture(scope="module")
def contents():
    reader = gguf.GGUFReader(SAMPLE)
    metadata = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    return metadata, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}


@pytest.fixture
def parts(contents, tmp_path):
    write_gguf(tmp_path / "model.gguf", *contents, split_max_tensors=6, small_first_shard=True)
    return sorted(tmp_path.glob("model-*-of-00003.gguf"))


def load(path):
    model = build_model(open_checkpoint(path))
    tokenizer = Tokenizer(path, vocab_size=model.vocab_size)
    load_chat_template(path, tokenizer, None)
    return tokenizer


def values_of(path):
    return {name: t.read().tobytes() for name, t in open_checkpoint(path).tensors.items()}


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_tensor_has_the_reference_bits(sample):
    path = SAMPLES_FOLDER / f"{sample}.gguf"
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    checkpoint = open_checkpoint(path)
    assert len(checkpoint.tensors) == len(stored)
    for name, tensor in checkpoint.tensors.items():
        reference = stored[gguf_name(name, checkpoint.config)]
        rows = gguf.dequantize(reference.data, reference.tensor_type)
        expected = rows[np.argsort(row_order(name, checkpoint.config, len(rows)))]
        assert (tensor.dtype, tensor.keep_values) == (reference.tensor_type.name, True)
        assert tensor.read().tobytes() == expected.tobytes()
        assert tensor.read(5, 43).tobytes() == expected[5:43].tobytes()


def test_the_samples_cover_every_type():
    types = {
        name: {t.dtype for t in read_gguf(SAMPLES_FOLDER / f"{name}.gguf")[1].values()}
        for name in SAMPLES
    }
    assert set().union(*types.values()) == {*ITEM_BYTES, *BLOCK_TYPES}
    assert types["llama-Q4_K_M"] == {"Q4_K", "Q6_K", "F32"}
    assert types["qwen3-Q5_K_M"] == {"Q5_K", "Q6_K", "F32"}
    assert types["llama-floats"] == set(ITEM_BYTES)


def test_version_2_and_another_alignment_read_the_same(contents, tmp_path):
    metadata, tensors = contents
    path = write_gguf(tmp_path / "a.gguf", metadata | {"general.alignment": 4096}, tensors)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert values_of(path) == values_of(SAMPLE)


def test_any_part_stands_for_a_split_model(parts):
    for path in (*parts, parts[0].parent):
        assert values_of(find_model(str(path))) == values_of(SAMPLE)
    assert load(parts[2]).encode("the salt") == load(SAMPLE).encode("the salt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[0].unlink(), "00001-of-00003.gguf is missing"),
        (lambda parts: parts[2].unlink(), "00003-of-00003.gguf is missing"),
        (lambda parts: parts[2].write_bytes(parts[1].read_bytes()), "3.gguf is not part 3 of"),
        (lambda parts: parts[2].write_bytes(SAMPLE.read_bytes()), "3.gguf is not part 3 of"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-99]), "3-of-00003.gguf is cut"),
    ],
)
def test_a_bad_part_is_named(parts, damage, message):
    damage(parts)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(parts[1])


def test_a_renamed_part_says_what_to_call_it(parts):
    with pytest.raises(ModelError, match=r"must end in -00002-of-00003\.gguf"):
        open_checkpoint(parts[1].rename(parts[1].with_name("model.gguf")))


def test_a_folder_stands_for_its_only_model(tmp_path):
    for name in ("a.gguf", "._a.gguf", "config.json"):
        (tmp_path / name).touch()
    assert find_model(str(tmp_path)) == tmp_path / "a.gguf"
    (tmp_path / "b.GGUF").touch()
    with pytest.raises(ModelError, match=r"several models.* a\.gguf, b\.GGUF"):
        find_model(str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    assert find_model(str(tmp_path)) == tmp_path


def test_a_file_without_a_suffix_is_known_by_its_start(tmp_path):
    (tmp_path / "blob").symlink_to(SAMPLE)
    assert values_of(find_model(str(tmp_path / "blob"))) == values_of(SAMPLE)


def retyped(number):
    def damage(data):
        at = data.index(b"blk.0.attn_q.weight") + len(b"blk.0.attn_q.weight") + 4 + 2 * 8
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: POINTER, "is a Git LFS pointer"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<!doctype html>", "is not a GGUF file"),
        (lambda data: data[:1000], "is cut short: it has 1,000 bytes"),
        (lambda data: data[:-40], "is cut short"),
        (lambda data: b"GGUF\1" + data[5:], "has GGUF version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "is damaged: .* tensors"),
        (retyped(gguf.GGMLQuantizationType.Q3_K), "'blk.0.attn_q.weight' .* Q3_K.*Q8_0.*Q6_K"),
        (retyped(999), "type number 999"),
        (retyped(gguf.GGMLQuantizationType.Q4_K), "is damaged: .* of type Q4_K has shape"),
        (retyped(gguf.GGMLQuantizationType.Q4_0), "does not start where the last one ends"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(ModelError, match=message) as caught:
        open_checkpoint(tmp_path / "bad.gguf")
    assert "bad.gguf" in str(caught.value)


def test_every_other_type_is_called_what_llama_cpp_calls_it(tmp_path):
    for kind in gguf.GGMLQuantizationType:
        if kind.name not in (*ITEM_BYTES, *BLOCK_TYPES):
            (tmp_path / "bad.gguf").write_bytes(retyped(kind)(SAMPLE.read_bytes()))
            with pytest.raises(ModelError, match=f"has type {kind.name},"):
                open_checkpoint(tmp_path / "bad.gguf")


ONES = np.ones(96, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "'gemma3'.* llama, qwen2, qwen3"),
        ({"general.architecture": "gpt-oss"}, {}, "'gpt-oss'.* safetensors"),
        ({"general.type": "adapter"}, {}, "general.type"),
        ({"llama.expert_count": 8}, {}, "expert_count .* got 8"),
        ({"llama.pooling_type": 3}, {}, "pooling_type"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "scaling.type .* 'yarn'"),
        ({"llama.rope.dimension_count": 12}, {}, "dimension_count .* 24, got 12"),
        ({"llama.rope.freq_base": -1.0}, {}, "rope_theta in the metadata"),
        ({"llama.attention.value_length": 12}, {}, "value_length"),
        ({"llama.attention.head_count": [4, 2]}, {}, "head_count .* got a list of 2"),
        ({"llama.attention.head_count": 0}, {}, "head_count .* positive"),
        ({"llama.context_length": ...}, {}, "context_length .* not set"),
        ({"llama.feed_forward_length": 128}, {}, r"has shape \[96, 160\]"),
        ({"llama.block_count": 2**31}, {}, "lacks tensor blk.1.attn_norm.weight"),
        (
            {"llama.attention.sliding_window": 8, "llama.attention.sliding_window_pattern": 2},
            {},
            "sliding_window",
        ),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model .* 't5'"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "token_type .* 400 numbers"),
        ({"tokenizer.ggml.suppress_tokens": [7]}, {}, "suppress_tokens"),
        ({"tokenizer.chat_template": "{% if %}"}, {}, "chat template .* line 1"),
        ({}, {"blk.0.ffn_up.weight": ...}, "lacks tensor blk.0.ffn_up.weight"),
        ({}, {"output.bias": ONES}, "has tensor 'output.bias'"),
        ({}, {"blk.0.attn_output.bias": ONES}, "has tensor 'blk.0.attn_output.bias'"),
        ({}, {"rope_freqs.weight": ONES}, "rope_freqs.weight .* width 24"),
        ({}, {"rope_freqs.weight": -ONES[:12]}, "12 positive numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(contents, tmp_path, keys, tensors, message):
    path = write_gguf(tmp_path / "odd.gguf", contents[0] | keys, contents[1] | tensors)
    with pytest.raises(ModelError, match=message) as caught:
        load(path)
    assert "odd.gguf" in str(caught.value)
    assert "config.json" not in str(caught.value)


def test_end_tokens_come_from_ids_and_from_spellings(contents, tmp_path):
    metadata, tensors = contents
    assert open_checkpoint(SAMPLE).eos_token_ids == {2, 4}  # </s> and <|im_end|>
    ids = {"tokenizer.ggml.eot_token_id": 30, "tokenizer.ggml.eom_token_id": 2**32 - 1}
    path = write_gguf(tmp_path / "a.gguf", metadata | ids, tensors)
    assert open_checkpoint(path).eos_token_ids == {2, 4, 30}


PATCHES = st.sampled_from([b"\0", b"\1", b"\x09", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\0" * 8])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    sample=st.sampled_from(["llama-Q8_0", "qwen2-mixed"]),
    # The sizes and the table of tensors are at the two ends of the header.
    edits=st.lists(
        st.tuples(st.integers(-1200, 800) | st.integers(0, 9000), PATCHES | st.binary(max_size=2)),
        min_size=1,
        max_size=2,
    ),
)
def test_any_damage_to_a_header_is_harmless_or_a_model_error(tmp_path_factory, sample, edits):
    source, path = SAMPLES_FOLDER / f"{sample}.gguf", tmp_path_factory.getbasetemp() / "fuzz.gguf"
    header_bytes = min(tensor.offset_bytes for tensor in read_gguf(source)[1].values())
    data = bytearray(source.read_bytes())
    for place, patch in edits:
        data[place % header_bytes : place % header_bytes + len(patch)] = patch
    path.write_bytes(data)
    tracemalloc.start()
    try:
        tokenizer = load(path)
        assert all(token < 400 for token in tokenizer.encode("the salt <|im_end|> 🦩"))
    except ModelError as error:
        assert "fuzz.gguf" in str(error)
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 16 * 2**20
