"""Qwen3: Qwen2 with a norm on each query and key head, and biases only if the config asks."""

from dataclasses import replace

from saltern.models.architecture import Architecture
from saltern.models.config import Config
from saltern.models.families.qwen2 import read_qwen2


def read_qwen3(config: Config) -> Architecture:
    return replace(
        read_qwen2(config.with_defaults({"head_dim": 128})),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        head_norms=True,
    )
