"""Converts a SmolLM2 checkpoint to the GGUF files that llama.cpp reads."""

import sys
from pathlib import Path

import gguf
import numpy as np

from benchmarks.peers import llama_cpp
from benchmarks.peers.installing import CACHE, model_key, run
from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import Checkpoint, open_checkpoint
from saltern.formats.hub import find_model
from saltern.formats.json_file import read_json


def gguf_file(model: str, precision: str) -> Path:
    """Return the model's file, making it the first time. llama-quantize makes the smaller types."""
    path = CACHE / "gguf" / f"{model_key(model)}-{precision}.gguf"
    if not path.exists():
        print(f"Converting {model} to {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if precision in ("F16", "BF16"):
            _write(open_checkpoint(find_model(model)), precision, partial)
        else:
            run(llama_cpp.build() / "llama-quantize", gguf_file(model, "F16"), partial, precision)
        partial.rename(path)
    return path


def _write(checkpoint: Checkpoint, precision: str, path: Path) -> None:
    config = checkpoint.config
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise ModelError("Only models laid out like SmolLM2 can be converted for llama.cpp.")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    for key, value in {
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "rope.dimension_count": head_dim,
        "vocab_size": config["vocab_size"],
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    _add_vocabulary(writer, checkpoint)
    _add_weights(writer, checkpoint, gguf.GGMLQuantizationType[precision], head_dim)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = read_json(checkpoint.folder / "tokenizer.json")
    size = checkpoint.config["vocab_size"]
    spellings = [f"[unused {token}]" for token in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for spelling, token in tokenizer["model"]["vocab"].items():
        spellings[token], kinds[token] = spelling, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        spellings[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(spellings)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    # The merges, the chat template and the ids of the special tokens.
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_weights(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, kind: gguf.GGMLQuantizationType, head_dim: int
) -> None:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, checkpoint.config["num_hidden_layers"])
    for tensor in checkpoint.tensors.values():
        name = names.get_name(tensor.name, try_suffixes=[".weight"])
        if name is None:
            raise ModelError(f"llama.cpp has no name for the tensor {tensor.name}.")
        values = tensor.read()
        if ".attn_q." in name or ".attn_k." in name:
            # llama.cpp rotates adjacent rows, where the checkpoint pairs the halves of a head.
            halves = np.split(values.reshape(-1, head_dim, values.shape[1]), 2, axis=1)
            values = np.stack(halves, axis=2).reshape(tensor.shape)
        stored = kind if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
