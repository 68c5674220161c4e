"""Whisper's next-token distributions from saltern and from transformers in float32.

To compare real weights: python -m tests.models.whisper_reference openai/whisper-base none int8
"""

import sys
from array import array

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from saltern.backends.runner import Embedded, Slice
from saltern.formats.hub import find_model
from tests.backends.driving import encode_tile, load
from tests.media import samples
from tests.models.reference import mean_kl

SPEECH = (
    "The quick brown fox jumps over the lazy dog. Then it runs into the forest, where the river "
    "is cold and the trees are tall. Nobody has seen it since Tuesday morning."
)
_CHUNK = 50  # so that one step holds both placeholders and tokens


def spoken(folder):
    """A window of generated speech as [frames, mel bins], and its text's tokens."""
    processor = WhisperProcessor.from_pretrained(folder)
    features = processor(samples.speech(SPEECH), sampling_rate=16000).input_features[0]
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    return np.ascontiguousarray(features.T), processor.tokenizer(" " + SPEECH).input_ids


def saltern_logprobs(folder, mel, tokens, **options):
    with load(folder, **options) as runner:
        rows = encode_tile(runner, mel.tobytes())
        prompt = array("i", [0] * len(rows) + list(tokens))
        blocks, logits = array("i", range(-(-len(prompt) // 16))), []
        for start in range(0, len(prompt), _CHUNK):
            stop = min(start + _CHUNK, len(prompt))
            wanted = max(0, stop - max(start, len(rows)))
            embedded = [Embedded(start, rows[start:stop])] if start < len(rows) else []
            runner.forward([Slice(prompt, blocks, start, stop, wanted, embedded=embedded)])
            logits += map(runner.logits, range(wanted))
    return torch.from_numpy(np.array(logits)).double().log_softmax(-1).numpy()


def reference_logprobs(folder, mel, tokens):
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(torch.from_numpy(mel.T)[None], decoder_input_ids=torch.tensor([tokens]))
    return output.logits[0].double().log_softmax(-1).numpy()


if __name__ == "__main__":
    source = find_model(sys.argv[1])
    window, text = spoken(source)
    expected = reference_logprobs(source, window, text)
    for quantization in sys.argv[2:] or ["none"]:
        found = saltern_logprobs(source, window, text, quantization=quantization)
        same = (found.argmax(-1) == expected.argmax(-1)).sum()
        print(f"{quantization}: mean KL {mean_kl(expected, found):.1e}, {same}/{len(text)} agree")
