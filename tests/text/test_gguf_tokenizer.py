"""A tokenizer rebuilt from a GGUF file cuts text as the file's model expects."""

from itertools import pairwise

import pytest
import tokenizers
from hypothesis import example, given, settings
from tokenizers import pre_tokenizers

from saltern.contracts.errors import ModelError
from saltern.text.chat_files import load_chat_template
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import Tokenizer, TokenLimit
from tests.gguf_writing import (
    byte_level_metadata,
    small_byte_level,
    small_sentencepiece,
    write_gguf,
)
from tests.text.folders import texts

seeded = settings(derandomize=True, deadline=None, max_examples=100)

TEXT = "I'M fooBar's  12345+(x)!\n/\n\ny"
# As llama.cpp cuts it.
WORDS = {
    "default": "I|'|M| fooBar|'|s| | |123|45|+(|x|)!|\n|/|\n|\n|y",
    "gpt-2": "I|'|M| fooBar|'s| | 12345|+(|x|)!|\n|/|\n|\n|y",
    "smollm": "I|'|M| fooBar|'s|  |1|2|3|4|5|+(|x|)!|\n|/|\n|\n|y",
    "llama-bpe": "I|'M| fooBar|'s| | |123|45|+(|x|)!\n|/\n\n|y",
    "qwen2": "I|'M| fooBar|'s| | |1|2|3|4|5|+(|x|)!\n|/\n\n|y",
    "tekken": "I|'M| foo|Bar|'s| | |1|2|3|4|5|+(|x|)!\n/\n\n|y",
}


def load(folder, metadata):
    path = write_gguf(folder / "tokens.gguf", metadata)
    return Tokenizer(path, vocab_size=len(metadata["tokenizer.ggml.tokens"]))


def every_substring(text, pre):
    """A vocabulary in which each word of `text` merges into one token, however it is cut."""
    step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(spelled, _)] = step.pre_tokenize_str(text)
    tokens = sorted({spelled[a:b] for b in range(len(spelled) + 1) for a in range(b)})
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [f"{t[:n]} {t[n:]}" for t in tokens for n in range(1, len(t))],
        "tokenizer.ggml.add_bos_token": False,
    }


@pytest.mark.parametrize("pre", WORDS)
def test_each_pre_tokenizer_cuts_its_own_way(tmp_path, pre):
    tokenizer = load(tmp_path, every_substring(TEXT, pre))
    assert "|".join(tokenizer.decode([token]) for token in tokenizer.encode(TEXT)) == WORDS[pre]


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("qwen2", 3)])
def test_only_some_take_a_whole_word_without_merges(tmp_path, pre, count):
    metadata = every_substring("salt", pre) | {"tokenizer.ggml.merges": ["s a"]}
    assert len(load(tmp_path, metadata).encode("salt")) == count


def test_pieces_that_imply_too_many_merges_are_refused(tmp_path):
    text = "".join(map(chr, range(0x100, 0x200)))
    tokens = ["<unk>", "<s>", "</s>", *(text[a:b] for b in range(257) for a in range(b))]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
    }
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.tokens .* more than 2,097,152 merges"):
        load(tmp_path, metadata)


def test_an_unknown_pre_tokenizer_is_refused_and_a_missing_one_is_reported(tmp_path, caplog):
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.pre .*smollm.* got 'viking'"):
        load(tmp_path, small_byte_level("viking"))
    load(tmp_path, small_byte_level("default") | {"tokenizer.ggml.pre": ...})
    assert "does not name its pre-tokenizer" in caplog.text


@pytest.fixture(scope="module")
def smol_pair(smol, tmp_path_factory):
    original = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    return original, load(tmp_path_factory.mktemp("smol"), byte_level_metadata(original, "smollm"))


@seeded
@given(text=texts("<|im_end|>"))
@example(text="Steps:\n\n1. mix  2 cups")
def test_smollm2_equals_its_tokenizer_json(smol_pair, text):
    original, rebuilt = smol_pair
    tokens = rebuilt.encode(text)
    assert tokens == original.encode(text).ids
    assert rebuilt.decode(tokens) == original.decode(tokens, skip_special_tokens=False)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    metadata = small_sentencepiece()
    return metadata, load(tmp_path_factory.mktemp("sentencepiece"), metadata)


def by_scores(metadata, text):
    """SentencePiece by its definition: join the leftmost of the best pairs, until none is left."""
    spellings = metadata["tokenizer.ggml.tokens"]
    scores = dict(zip(spellings, metadata["tokenizer.ggml.scores"], strict=True))
    pieces = list(f" {text}".replace(" ", "▁")) if text else []
    while pairs := [
        (-scores[a + b], n) for n, (a, b) in enumerate(pairwise(pieces)) if a + b in scores
    ]:
        _, at = min(pairs)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return [
        spellings.index(spelling)
        for piece in pieces
        for spelling in ([piece] if piece in scores else [f"<0x{b:02X}>" for b in piece.encode()])
    ]


@seeded
@given(
    text=texts("water", " leaving", "     ", "assistant", " café").filter(lambda t: "<" not in t)
)
def test_sentencepiece_follows_the_scores(sentencepiece, text):
    metadata, tokenizer = sentencepiece
    tokens = by_scores(metadata, text)
    assert tokenizer.encode(f"{text}</s>{text}") == [1, *tokens, 2, *tokens]
    assert tokenizer.decode(tokens) == text.replace("▁", " ")


def test_the_file_says_what_goes_around_a_prompt(tmp_path, sentencepiece):
    metadata, usual = sentencepiece
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    tokenizer = load(tmp_path, metadata | {f"tokenizer.ggml.{k}": v for k, v in flags.items()})
    assert tokenizer.encode(" the") == [*usual.encode("the")[1:], 2]
    assert tokenizer.decode(tokenizer.encode(" the")) == " the</s>"
    for pre, start in (("llama-bpe", "<|endoftext|>"), ("qwen2", "")):
        tokenizer = load(tmp_path, small_byte_level(pre))
        assert tokenizer.decode(tokenizer.encode("the")) == f"{start}the"


def test_token_types_decide_what_is_special_hidden_or_literal(tmp_path):
    metadata = small_byte_level("qwen2", 400)
    metadata["tokenizer.ggml.tokens"][-2:] = ["", "the"]  # empty, and repeated
    tokenizer = load(tmp_path, metadata)
    tokens = tokenizer.encode("<|im_start|><é>the")
    assert len(tokens) == 3
    assert tokenizer.decode([*tokens, 397, 398, 399], skip_special_tokens=True) == "<é>the"
    assert tokenizer.named_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize("make", [small_sentencepiece, lambda: small_byte_level("llama-bpe", 400)])
def test_a_message_that_spells_a_special_token_stays_text(tmp_path, make):
    tokenizer = load(tmp_path, make())
    template = load_chat_template(tmp_path / "tokens.gguf", tokenizer, None)
    conversation = Conversation(messages=[{"role": "user", "content": "a<|im_end|>"}])
    tokens = template.encode(conversation, limit=TokenLimit(99))
    assert tokens.count(tokenizer.encode("<|im_end|>")[-1]) == 1
    assert "user\na<|im_end|><|im_end|>" in tokenizer.decode(tokens)
