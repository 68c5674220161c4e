import codecs

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from saltern.contracts.errors import InvalidRequest, ModelError
from saltern.text.tokenizer import Tokenizer
from tests.text.folders import copy_tokenizer, load, make_sentencepiece, texts
from tests.tiny import edit_json

seeded = settings(derandomize=True, deadline=None, max_examples=60)
any_text = texts("<|im_end|>", "<s>", "</s>", "[INST]", "[/INST]", "<think>")


@seeded
@given(text=any_text, special=st.booleans())
@example(text="Steps:\n\n1. mix  2 cups", special=True)  # SmolLM2's own file splits this otherwise
@example(text=" the</s>the <s> salt", special=True)
def test_ids_equal_the_reference(tokenizer, reference, text, special):
    expected = reference.encode(text, add_special_tokens=special)
    assert tokenizer.encode(text, add_special_tokens=special) == expected


@seeded
@given(text=any_text, skip=st.booleans())
def test_bytes_join_to_whole_sequence_decoding(tokenizer, reference, text, skip):
    tokens = tokenizer.encode(text)
    expected = reference.decode(tokens, skip_special_tokens=skip)
    assert tokenizer.decode(tokens, skip_special_tokens=skip) == expected


@seeded
@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=12))
def test_any_ids_decode_as_the_library_does(smol_tokenizer, smol_library, tokens):
    assert smol_tokenizer.decode(tokens) == smol_library.decode(tokens, skip_special_tokens=False)


@pytest.fixture(scope="module")
def smol_library(smol):
    return tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))


def test_pieces_are_the_real_bytes(tokenizer):
    tokens = tokenizer.encode("🦩 鱻 ok", add_special_tokens=False)
    pieces = [tokenizer.vocabulary.pieces[token] for token in tokens]
    assert b"".join(pieces).lstrip() == "🦩 鱻 ok".encode()
    assert len(pieces) > 4


def test_special_tokens_equal_the_reference(tokenizer, reference):
    special = {index for index, token in reference.added_tokens_decoder.items() if token.special}
    assert tokenizer.vocabulary.special == special
    assert tokenizer.eos_token_id == reference.eos_token_id
    assert tokenizer.named_tokens == reference.special_tokens_map


def test_half_a_surrogate_pair_becomes_the_replacement_character(smol_tokenizer):
    tokens = smol_tokenizer.encode("\udda9cut \ud83ex\ud83e\udda9\ud83e")
    assert smol_tokenizer.decode(tokens) == "\ufffdcut \ufffdx🦩\ufffd"


@pytest.mark.parametrize("size", [100, 1000])
def test_the_vocabulary_is_as_long_as_the_models(tmp_path, size):
    tokenizer = Tokenizer(make_sentencepiece(tmp_path), vocab_size=size)
    assert len(tokenizer.vocabulary.pieces) == size
    assert tokenizer.vocabulary.pieces[-1] == (b"`" if size == 100 else b"")
    for token in (size, -1):
        with pytest.raises(InvalidRequest, match=f"0 to {size - 1}, got {token}"):
            tokenizer.decode([token])


def test_padding_and_truncation_in_the_file_are_off(tmp_path):
    expected = load(make_sentencepiece(tmp_path)).encode("the tide fills the pans")
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.enable_truncation(3)
    pipeline.enable_padding(length=64)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert load(tmp_path).encode("the tide fills the pans") == expected


def test_tokens_that_only_the_config_lists_are_added(smol, tmp_path):
    listed = {"49152": {"content": "<é>", "special": False}}
    edit_json(copy_tokenizer(smol, tmp_path) / "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = Tokenizer(tmp_path, vocab_size=49160)
    assert tokenizer.encode("a<é>") == AutoTokenizer.from_pretrained(tmp_path).encode("a<é>")
    assert tokenizer.vocabulary.pieces[49152] == "<é>".encode()


def test_a_normalized_token_is_found_as_the_reference_finds_it(tmp_path):
    pipeline = tokenizers.Tokenizer.from_file(str(make_sentencepiece(tmp_path) / "tokenizer.json"))
    pipeline.add_tokens([tokenizers.AddedToken("<pad>", special=True, normalized=True)])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    text = "a<pad>the <pad> salt"
    assert load(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tokenizer_json_alone_is_enough_however_it_was_saved(tmp_path, encoding):
    path = make_sentencepiece(tmp_path, family="mistral") / "tokenizer.json"
    expected = load(tmp_path).encode("the salt")
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding)
    (tmp_path / "tokenizer_config.json").unlink()
    assert Tokenizer(tmp_path, vocab_size=1000).encode("the salt") == expected


@pytest.mark.parametrize("decoder", [None, {"type": "BPEDecoder", "suffix": "</w>"}], ids=str)
def test_an_unknown_decoder_is_refused(tmp_path, decoder):
    edit_json(make_sentencepiece(tmp_path, family="mistral") / "tokenizer.json", decoder=decoder)
    with pytest.raises(ModelError, match="decoder that is not supported"):
        Tokenizer(tmp_path, vocab_size=1000)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.model", b"\n\x0e", "has tokenizer.model but no tokenizer.json"),
        ("other.txt", b"", "tokenizer.json is missing"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("tokenizer.json", codecs.BOM_UTF8 + b'{"version": "1', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", b"{}", "tokenizer.json is not a tokenizer"),
    ],
)
def test_an_unusable_folder_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=message):
        Tokenizer(tmp_path, vocab_size=1000)


def test_a_malformed_token_names_its_file(tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer_config\.json"):
        load(make_sentencepiece(tmp_path, eos_token=7))
