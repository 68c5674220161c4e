"""How a model's image processor turns bytes into floats."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from saltern.formats.json_file import read_optional_json
from saltern.models.config import Config

_DEFAULTS = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}


@dataclass(frozen=True, slots=True)
class Normalization:
    factor: float
    means: tuple[float, ...]  # one per channel
    deviations: tuple[float, ...]

    def __call__(self, pixels: npt.NDArray[np.uint8]) -> npt.NDArray[np.float32]:
        """The channels are on the last axis but one."""
        values = np.multiply(pixels, np.float32(self.factor), dtype=np.float32)
        values -= np.array(self.means, np.float32)[:, None]
        values /= np.array(self.deviations, np.float32)[:, None]
        return values


def read_normalization(folder: Path) -> Normalization:
    """transformers 5 saves the settings inside the processor's file, and reads that first."""
    source = "processor_config.json"
    config = Config(read_optional_json(folder / source), source=source).section("image_processor")
    if not config.values:
        source = "preprocessor_config.json"
        config = Config(read_optional_json(folder / source), source=source)
    config = config.with_defaults(_DEFAULTS)
    factor = config.number("rescale_factor") if config.flag("do_rescale") else 1.0
    if not config.flag("do_normalize"):
        return Normalization(factor, (0.0,) * 3, (1.0,) * 3)
    deviations = _per_channel(config, "image_std")
    if min(deviations) <= 0:
        raise config.refuse("image_std", "above 0")
    return Normalization(factor, _per_channel(config, "image_mean"), deviations)


def _per_channel(config: Config, key: str) -> tuple[float, ...]:
    value = config.values[key]
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and abs(x) < 1e38 for x in values):
        raise config.refuse(key, "a number, or one for each of 3 channels")
    return tuple(map(float, values))
