"""Whether this build of torch can use the GPU that the driver reports."""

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
    return None
