"""Rotary frequencies. They are fixed at load, and computed in float32 as the reference does."""

import math

import numpy as np
import numpy.typing as npt

from saltern.backends.ops import Rope
from saltern.contracts.errors import ModelError
from saltern.models.config import Config

# "dynamic" departs from "default" only past max_position_embeddings, which is never served.
ROPE_TYPES = ("default", "linear", "llama3", "dynamic")
_DEFAULT_THETA = 10_000.0

Frequencies = npt.NDArray[np.float32]


def read_rope(config: Config, head_dim: int) -> Rope:
    # Before transformers 5 the object was rope_scaling, and rope_theta stood beside it.
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.refuse(rope.prefix.rstrip("."), "the same for every layer")
    type_key = "rope_type" if rope.has("rope_type") else "type"
    rope_type = rope.choice(type_key, ROPE_TYPES) if rope.has(type_key) else "default"

    theta = _DEFAULT_THETA
    for source in (config, rope):  # the inner value wins
        if source.has("rope_theta"):
            theta = source.number("rope_theta")
        if source.has("partial_rotary_factor") and source.number("partial_rotary_factor") != 1:
            raise source.refuse("partial_rotary_factor", "1, since whole heads are rotated")
    if config.flag("rope_interleaved"):
        raise config.refuse("rope_interleaved", "false")

    with np.errstate(all="ignore"):  # absurd values overflow, and are refused below
        frequencies = _unscaled(theta, head_dim)
        if rope_type == "linear":
            frequencies /= np.float32(rope.number("factor"))
        elif rope_type == "llama3":
            frequencies = _llama3(frequencies, rope, _trained_positions(config, rope))
        if rope.has("frequency_divisors"):
            frequencies /= _divisors(rope, len(frequencies))
    if not np.isfinite(frequencies).all():
        raise ModelError(f"rope_theta and the scaling factors in {config.source} overflow float32.")
    return Rope(tuple(frequencies.tolist()))


def _unscaled(theta: float, head_dim: int) -> Frequencies:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # Rounded from float64: numpy's float32 power gives different bits on different CPUs.
    powers = [float(np.float32(theta)) ** exponent for exponent in exponents.tolist()]
    return np.reciprocal(np.array(powers, np.float32))


def _divisors(rope: Config, count: int) -> Frequencies:
    """Not a key of transformers: a GGUF file gives Llama 3's scaling as one number per wave."""
    values = rope.values["frequency_divisors"]
    if not (
        isinstance(values, list)
        and len(values) == count
        and all(type(value) is float and 0 < value < math.inf for value in values)
    ):
        raise rope.refuse("frequency_divisors", f"{count} positive numbers")
    return np.array(values, np.float32)


def _trained_positions(config: Config, rope: Config) -> int:
    for source in (config, rope):  # here the outer value wins
        if source.has("original_max_position_embeddings"):
            return source.integer("original_max_position_embeddings")
    return config.integer("max_position_embeddings")


def _llama3(frequencies: Frequencies, rope: Config, trained_positions: int) -> Frequencies:
    """Slow the waves that turn few times over the trained length, and keep the fast ones."""
    factor = rope.number("factor")
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.refuse("high_freq_factor", "at least low_freq_factor")
    turns = trained_positions / (2 * math.pi / frequencies)
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns > few
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)
