"""Whether this build of torch can use the GPU that the driver reports."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

_LEAST_CAPABILITY = (8, 0)  # the first with bfloat16 products


def cuda_obstacle() -> str | None:
    """The cause and its remedy, or None."""
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA. Run pip uninstall torch, then "
            'pip install ".[torch]" in a clone of saltern, with PyPI as the index'
        )
    if not torch.cuda.is_available():
        return f"torch cannot start CUDA {torch.version.cuda}. Update the NVIDIA driver"
    if (capability := torch.cuda.get_device_capability()) < _LEAST_CAPABILITY:
        return (
            "{} has compute capability {}.{}, and the kernels need {}.{}. Choose another GPU with "
            "CUDA_VISIBLE_DEVICES"
        ).format(torch.cuda.get_device_name(), *capability, *_LEAST_CAPABILITY)
    return _build_obstacle()


def _build_obstacle() -> str | None:
    """Triton builds a Python extension before its first launch. This looks where it does."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler at run time. Install gcc or clang, or name one with CC"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return f"Triton needs {header}. Install Python's headers (python3-dev on Debian and Ubuntu)"
    return None
