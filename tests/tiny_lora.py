"""Seeded LoRA adapters, written in PEFT's format without torch."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from saltern.formats.checkpoint import open_checkpoint

ALL_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def make_adapter(
    folder: Path,
    model: Path,
    *,
    seed: int = 0,
    rank: int = 4,
    targets: tuple[str, ...] = ALL_LINEAR,
    strength: float = 0.5,
    **settings: Any,
) -> Path:
    """Adapt the layers of a model folder or GGUF file. `settings` go into adapter_config.json.

    A module's outputs move by about `strength` times the size of its inputs.
    """
    random, tensors = np.random.default_rng(seed), {}
    for name, weight in sorted(open_checkpoint(model).tensors.items()):
        match = re.fullmatch(r"(.*\.\d+\..*\.(\w+))\.weight", name)
        if match and match[2] in targets and "vision" not in name:
            outputs, inputs = weight.shape[::-1] if match[2].startswith("c_") else weight.shape
            down = random.standard_normal((rank, inputs), np.float32) / inputs**0.5
            up = random.standard_normal((outputs, rank), np.float32) * (strength / 2 / rank**0.5)
            tensors[f"base_model.model.{match[1]}.lora_A.weight"] = down
            tensors[f"base_model.model.{match[1]}.lora_B.weight"] = up
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(targets),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
