"""Random models written without torch, which is very slow to import under the sanitizers."""

import json
import struct

import numpy as np

from tests.backends.driving import VOCAB

DECODER = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}
# Logits and attention scores spread over a few units, as in a trained model.
_GAINS = {"embed_tokens": 3, "lm_head": 3, "q_proj": 1.5, "k_proj": 1.5, "query": 1.5, "key": 1.5}


def write_decoder(folder, *, dtype="BF16", edit=None, **settings):
    """A Qwen3 model, or with `model_type="llama"` one without norms on its heads."""
    config = DECODER | settings
    return _write(folder, config, _decoder_shapes(config), dtype, edit)


def _decoder_shapes(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    projections = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape in (projections | {"o": (hidden, queries)}).items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    layer |= {f"mlp.{name}_proj.weight": (inner, hidden) for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = (hidden, inner)
    shapes = {f"{name}.weight": (VOCAB, hidden) for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_encoder(folder, **config):
    """A RoBERTa classifier, whose body a list of modules may pool instead."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": VOCAB, "position": config["max_position_embeddings"], "token_type": 2}
    square = ("self.query", "self.key", "self.value", "output.dense")
    layer = {f"attention.{name}": (hidden, hidden) for name in square}
    layer |= {"intermediate.dense": (inner, hidden), "output.dense": (hidden, inner)}
    layer |= {"attention.output.LayerNorm": (hidden,), "output.LayerNorm": (hidden,)}
    modules = {"classifier.dense": (hidden, hidden), "classifier.out_proj": (2, hidden)}
    modules["roberta.embeddings.LayerNorm"] = (hidden,)
    for index in range(2):
        modules |= {f"roberta.encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    for name, rows in tables.items():
        shapes[f"roberta.embeddings.{name}_embeddings.weight"] = (rows, hidden)
    config |= {"model_type": "roberta", "vocab_size": VOCAB, "num_hidden_layers": 2}
    config["architectures"] = ["RobertaForSequenceClassification"]
    return _write(folder, config, shapes, "BF16", None)


def write_whisper(folder, **config):
    hidden, mels = config["d_model"], config["num_mel_bins"]
    modules = {"encoder.conv1": (hidden, mels, 3), "encoder.conv2": (hidden, hidden, 3)}
    for half, blocks in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        inner = config[f"{half}_ffn_dim"]
        layer = {"fc1": (inner, hidden), "fc2": (hidden, inner), "final_layer_norm": (hidden,)}
        for block in blocks:
            layer |= {f"{block}.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
            layer[f"{block}_layer_norm"] = (hidden,)
        for index in range(config[f"{half}_layers"]):
            modules |= {f"{half}.layers.{index}.{name}": shape for name, shape in layer.items()}
        modules[f"{half}.layer_norm"] = (hidden,)
    shapes = {f"model.{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"model.{n}.bias": shape[:1] for n, shape in modules.items() if "k_proj" not in n}
    shapes["model.encoder.embed_positions.weight"] = (config["max_source_positions"], hidden)
    shapes["model.decoder.embed_positions.weight"] = (config["max_target_positions"], hidden)
    shapes["model.decoder.embed_tokens.weight"] = (VOCAB, hidden)
    config |= {"model_type": "whisper", "vocab_size": VOCAB}
    return _write(folder, config, shapes, "BF16", None)


def write_vlm(folder, **vision):
    """An Idefics3 model, in which a token is 3 x 3 patches."""
    hidden, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    text = DECODER | {"model_type": "llama", "hidden_size": 72}
    shapes = {
        name.replace("model.", "model.text_model."): shape
        for name, shape in _decoder_shapes(text).items()
    }
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (inner, hidden), "mlp.fc2": (hidden, inner)}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    modules = {"embeddings.patch_embedding": (hidden, 3, patch, patch), "post_layernorm": (hidden,)}
    modules |= {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    for name, shape in modules.items():
        shapes[f"model.vision_model.{name}.weight"] = shape
        shapes[f"model.vision_model.{name}.bias"] = shape[:1]
    positions = (vision["image_size"] // patch) ** 2
    shapes["model.vision_model.embeddings.position_embedding.weight"] = (positions, hidden)
    shapes["model.connector.modality_projection.proj.weight"] = (72, 9 * hidden)
    config = {"model_type": "idefics3", "scale_factor": 3, "text_config": text}
    config["vision_config"] = vision | {"num_hidden_layers": 1}
    return _write(folder, config, shapes, "BF16", None)


def _write(folder, config, shapes, dtype, edit):
    generator = np.random.default_rng(0)
    tensors = {
        name: _values(name, generator.standard_normal(shape)) for name, shape in shapes.items()
    }
    if edit:
        edit(tensors)
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        upper_halves = (values.view("<u4") >> 16).astype("<u2")
        stored = (upper_halves if dtype == "BF16" else values.astype("<f2")).tobytes()
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _values(name, noise):
    if name.lower().endswith(("norm.weight", "norm1.weight", "norm2.weight")):
        return (1 + 0.2 * noise).astype("<f4")
    if name.endswith(".bias"):
        return (0.5 * noise).astype("<f4")
    return (_GAINS.get(name.split(".")[-2], 1) * noise / noise.shape[1] ** 0.5).astype("<f4")
