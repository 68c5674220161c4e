"""Rotary frequencies. They are fixed at load, and computed in float32 as the reference does."""

import math

import numpy as np
import numpy.typing as npt

from saltern.backends.ops import Rope
from saltern.contracts.errors import ModelError
from saltern.models.config import Config

# "dynamic" departs from "default" only past max_position_embeddings, which is never served.
ROPE_TYPES = ("default", "linear", "llama3", "dynamic", "yarn", "longrope")
_DEFAULT_THETA = 10_000.0
_TRAINED = "original_max_position_embeddings"
MAX_POSITIONS = 2**31 - 1

Frequencies = npt.NDArray[np.float32]


def rope_key(config: Config) -> str:
    """Before transformers 5 the object was rope_scaling, and rope_theta stood beside it."""
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def read_rope(
    config: Config, head_dim: int, *, partial: bool = False, key: str | None = None
) -> Rope:
    """Read the object at `key`. With `partial`, the family may rotate a part of each head."""
    key = key or rope_key(config)
    rope = config.section(key)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.refuse(key, "the same for every layer")
    rope_type = _type_of(rope)

    theta, width = _DEFAULT_THETA, head_dim
    for source in (config, rope):  # the inner value wins
        theta = source.optional_number("rope_theta") or theta
        if share := source.optional_number("partial_rotary_factor"):
            width = int(head_dim * share)
            if share != 1 and not partial:
                raise source.refuse("partial_rotary_factor", "1, since whole heads are rotated")
            if width % 2 or not 0 < width <= head_dim:
                raise source.refuse("partial_rotary_factor", "a share of whole pairs in a head")
    config.forbid("rope_interleaved")

    with np.errstate(all="ignore"):  # absurd values overflow, and are refused below
        frequencies, scale = _unscaled(theta, width), 1.0
        if rope_type == "linear":
            frequencies /= np.float32(rope.number("factor"))
        elif rope_type == "llama3":
            frequencies = _llama3(frequencies, rope, _trained_positions(config, rope))
        elif rope_type == "yarn":
            frequencies, scale = _yarn(frequencies, theta, config, rope)
        elif rope_type == "longrope":
            frequencies, scale = _longrope(frequencies, config, rope)
        # Not a key of transformers: a GGUF file gives Llama 3's scaling as one number per wave.
        if rope.has("frequency_divisors"):
            frequencies /= _divisors(rope, "frequency_divisors", frequencies)
        if not (np.isfinite(frequencies).all() and np.isfinite(np.float32(scale))):
            raise ModelError(
                f"rope_theta and the scaling factors in {config.source} overflow float32."
            )
    return Rope(tuple(frequencies.tolist()), scale)


def read_context(config: Config) -> int:
    """The positions that `read_rope`'s frequencies are meant for."""
    rope, positions = config.section(rope_key(config)), config.integer("max_position_embeddings")
    if _type_of(rope) == "yarn":  # Qwen's instructions add a factor, and leave the length as it was
        stretched = int(_trained_positions(config, rope) * _stretch(config, rope))
        return max(positions, min(stretched, MAX_POSITIONS))
    if _type_of(rope) == "longrope" and not _is_long(config, rope):
        return min(positions, _trained_positions(config, rope))
    return positions


def _type_of(rope: Config) -> str:
    key = "rope_type" if rope.has("rope_type") else "type"
    return rope.choice(key, ROPE_TYPES) if rope.has(key) else "default"


def _unscaled(theta: float, width: int) -> Frequencies:
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    # Rounded from float64: numpy's float32 power gives different bits on different CPUs.
    powers = [float(np.float32(theta)) ** exponent for exponent in exponents.tolist()]
    return np.reciprocal(np.array(powers, np.float32))


def _divisors(rope: Config, key: str, frequencies: Frequencies) -> Frequencies:
    return np.array(rope.numbers(key, len(frequencies)), np.float32)


def _trained_positions(config: Config, rope: Config) -> int:
    for source in (config, rope):  # here the outer value wins
        if source.has(_TRAINED):
            return source.integer(_TRAINED, least=2)
    return config.integer("max_position_embeddings", least=2)


def _stretch(config: Config, rope: Config) -> float:
    return rope.optional_number("factor") or (
        config.integer("max_position_embeddings") / _trained_positions(config, rope)
    )


def _llama3(frequencies: Frequencies, rope: Config, trained_positions: int) -> Frequencies:
    """Slow the waves that turn few times over the trained length, and keep the fast ones."""
    factor = rope.number("factor")
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.refuse("high_freq_factor", "at least low_freq_factor")
    turns = trained_positions / (2 * math.pi / frequencies)
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns > few
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _yarn(
    frequencies: Frequencies, theta: float, config: Config, rope: Config
) -> tuple[Frequencies, float]:
    """Like Llama 3's, but blended by the wave's index, and with sharper attention."""
    if theta <= 1:
        raise config.with_values({"rope_theta": theta}).refuse("rope_theta", "above 1 for YaRN")
    waves, factor = len(frequencies), _stretch(config, rope)

    def setting(key: str) -> float | None:
        return None if rope.values.get(key) == 0 else rope.optional_number(key)  # 0 means unset

    def wave_that_turns(times: float) -> float:
        length = _trained_positions(config, rope) / times
        return waves * math.log(length / (2 * math.pi)) / math.log(theta)

    def sharpness(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = wave_that_turns(setting("beta_fast") or 32)
    last = wave_that_turns(setting("beta_slow") or 1)
    if rope.with_defaults({"truncate": True}).flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * waves - 1)
    steps = np.arange(waves, dtype=np.float32) - np.float32(first)
    slowed = np.clip(steps / np.float32(last - first or 0.001), 0, 1)
    blended = slowed * frequencies / np.float32(factor) + (1 - slowed) * frequencies

    over, under = setting("mscale"), setting("mscale_all_dim")
    scale = sharpness(over) / sharpness(under) if over and under else sharpness(1)
    return np.asarray(blended, np.float32), rope.optional_number("attention_factor") or scale


def _is_long(config: Config, rope: Config) -> bool:
    """transformers switches factors when a sequence outgrows the trained length, and recomputes.

    A cached key would then depend on later tokens. So the context that is asked for decides.
    """
    return (config.max_model_len or 0) > _trained_positions(config, rope)


def _longrope(frequencies: Frequencies, config: Config, rope: Config) -> tuple[Frequencies, float]:
    short, long = (_divisors(rope, key, frequencies) for key in ("short_factor", "long_factor"))
    growth = math.log(max(_stretch(config, rope), 1)) / math.log(_trained_positions(config, rope))
    return (
        frequencies / (long if _is_long(config, rope) else short),
        rope.optional_number("attention_factor") or math.sqrt(1 + growth),
    )
