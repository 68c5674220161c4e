"""Other weights for a tiny model, as a trainer would send them."""

import shutil
from pathlib import Path


def tensors_of(folder: Path) -> dict:
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def trained(tensors: dict, seed: int) -> dict:
    import torch

    generator = torch.Generator().manual_seed(seed)
    return {
        name: (each * (1 + 0.3 * torch.randn(each.shape, generator=generator))).to(each.dtype)
        for name, each in tensors.items()
    }


def as_body(tensors: dict) -> bytes:
    from safetensors.torch import save

    return save(tensors)


def as_folder(tensors: dict, like: Path, folder: Path) -> Path:
    shutil.copytree(like, folder, dirs_exist_ok=True)
    (folder / "model.safetensors").write_bytes(as_body(tensors))
    return folder
