"""Which backend and device the options mean here. torch is imported only if it may be used."""

import importlib.util
import logging
from dataclasses import dataclass

from saltern.backends.cpu.backend import CpuBackend, CpuEncoderBackend
from saltern.backends.encoding import EncoderBackend
from saltern.backends.machine import count_gpus, usable_memory_bytes
from saltern.backends.ops import Model, tower_of
from saltern.backends.runner import Backend
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions

logger = logging.getLogger(__name__)

_INSTALL = 'pip install ".[torch]" in a clone of saltern'
_MEDIA = "A model that takes images or audio"


@dataclass(frozen=True, slots=True)
class Choice:
    backend: str
    device: str
    passed_over: str | None = None  # why a GPU that is there goes unused, when none was asked for


def choose(options: EngineOptions, *, media: bool = False) -> Choice:
    """Raises InvalidOption, with the remedy. `media` says that the model has a tower."""
    if media and (options.backend == "torch" or options.device == "cuda"):
        asked = "--backend torch" if options.backend == "torch" else "--device cuda"
        raise InvalidOption(
            f"{_MEDIA} needs the native backend, so it cannot go with {asked}. Leave that out."
        )
    if options.device == "cuda":
        if obstacle := _cuda_obstacle():
            raise InvalidOption(f"--device cuda cannot be used: {obstacle}, or use --device cpu.")
        return Choice("torch", "cuda")
    if options.backend == "torch" and not _installed("torch"):
        raise InvalidOption(f"--backend torch needs the torch extra. Run {_INSTALL}.")
    on_cpu = "torch" if options.backend == "torch" else "native"
    if options.device == "cpu" or options.backend == "native" or not count_gpus():
        return Choice(on_cpu, "cpu")
    if flag := options.native_only() or (media and _MEDIA.lower()):
        return Choice(on_cpu, "cpu", f"{flag} needs the native backend")
    obstacle = _cuda_obstacle()
    return Choice(on_cpu, "cpu", obstacle) if obstacle else Choice("torch", "cuda")


def decoder_backend(model: Model, options: EngineOptions) -> Backend:
    choice = _announced(options, media=tower_of(model) is not None)
    if choice.backend == "native":
        return CpuBackend(
            model,
            threads=options.threads,
            quantization=options.quantization,
            arithmetic=options.arithmetic,
        )
    from saltern.backends.torch.backend import TorchBackend

    return TorchBackend(model, device=choice.device, threads=options.threads)


def encoder_backend(model: Model, options: EngineOptions) -> EncoderBackend:
    choice = _announced(options)
    if choice.backend == "native":
        return CpuEncoderBackend(
            model,
            threads=options.threads,
            quantization=options.quantization,
            arithmetic=options.arithmetic,
        )
    from saltern.backends.torch.backend import TorchEncoderBackend

    return TorchEncoderBackend(model, device=choice.device, threads=options.threads)


def usable_bytes(device: str) -> int:
    """The memory that a model on this device may plan for."""
    if device == "cpu":
        return usable_memory_bytes()
    from saltern.backends.torch.device_memory import usable_device_bytes

    return usable_device_bytes()


def _announced(options: EngineOptions, *, media: bool = False) -> Choice:
    choice = choose(options, media=media)
    if choice.passed_over:
        logger.warning("The GPU is not used: %s. --device cpu silences this.", choice.passed_over)
    return choice


def _cuda_obstacle() -> str | None:
    found, extra = count_gpus(), _installed("torch") and _installed("triton")
    if not found:
        also = "" if extra else f", run {_INSTALL}"
        return (
            "no NVIDIA GPU was found. Check that nvidia-smi lists one and that "
            f"CUDA_VISIBLE_DEVICES does not hide it{also}"
        )
    if not extra:
        return f"the torch extra is missing. Run {_INSTALL}"
    from saltern.backends.torch.device import cuda_obstacle

    return cuda_obstacle()


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
