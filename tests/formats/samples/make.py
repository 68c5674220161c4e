"""Makes the GGUF files in this folder: random one-layer models, through llama.cpp's quantizer.

python -m tests.formats.samples.make PATH/TO/llama-quantize
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.gguf_writing import convert, small_byte_level, small_sentencepiece, write_gguf
from tests.tiny import make_tiny

SAMPLES_FOLDER = Path(__file__).parent
VOCAB_SIZE = 400
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_NARROW = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 24}  # too narrow for K types
_TIED = {"tie_word_embeddings": True}


@dataclass(frozen=True)
class Sample:
    family: str
    config: dict[str, Any]
    mix: str
    overrides: str = ""

    def make_folder(self, folder: Path) -> Path:
        sizes = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 1}
        return make_tiny(folder, self.family, dtype="float32", **sizes | self.config)


SAMPLES = {
    "llama-Q4_K_M": Sample("llama", _WIDE, "Q4_K_M"),
    "qwen3-Q5_K_M": Sample("qwen3", _WIDE | _TIED, "Q5_K_M"),
    "qwen2-mixed": Sample(
        "qwen2",
        _WIDE | _TIED,
        "Q4_K_M",
        "token_embd=q5_1 attn_q=q4_0 attn_k=q4_1 attn_v=q5_0 attn_output=q5_1 "
        "ffn_gate=q4_K ffn_up=q8_0 ffn_down=q5_K",
    ),
    "llama-narrow-Q4_K_M": Sample("llama", _NARROW | _TIED, "Q4_K_M"),
    "llama-Q4_0": Sample("llama", _NARROW | {"attention_bias": True, "mlp_bias": True}, "Q4_0"),
    "llama-Q8_0": Sample("llama", _NARROW | _TIED, "Q8_0"),
    "llama-part-floats": Sample("llama", _NARROW | _TIED, "Q4_1", "attn_k=bf16 ffn_gate=f16"),
    "llama-floats": Sample(
        "llama",
        _NARROW | _TIED,
        "Q8_0",  # llama-quantize takes overrides only for a quantized mix
        "token_embd=f16 attn_q=bf16 attn_k=f32 attn_v=f16 attn_output=bf16 "
        "ffn_gate=f16 ffn_up=bf16 ffn_down=f32",
    ),
}


def main(quantizer: str) -> None:
    for name, sample in SAMPLES.items():
        with tempfile.TemporaryDirectory() as scratch:
            metadata, tensors = convert(sample.make_folder(Path(scratch)))
            if sample.family == "llama":
                metadata |= small_sentencepiece(VOCAB_SIZE)
            else:
                metadata |= small_byte_level("qwen2", VOCAB_SIZE)
            source = write_gguf(Path(scratch, "F32.gguf"), metadata, tensors)
            flags = [word for each in sample.overrides.split() for word in ("--tensor-type", each)]
            target = SAMPLES_FOLDER / f"{name}.gguf"
            subprocess.run([quantizer, *flags, source, target, sample.mix, "1"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
