"""Compiles the Triton kernels for a GPU that is not there, and reports what each one needs.

    python -m tests.triton_kernels.compiling 90 [MODEL[:ROWS,ROWS...] ...]

A layer of each model runs through `TritonKernels` on tensors without storage. Triton is told that
the GPU is present, and every launch stops after its compile. So what is compiled is exactly what
would run: the same tiles, warps, stages and specializations.
It exits with 1 if a kernel has a fault.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from saltern.backends.ops import Clamped
from saltern.backends.torch.kernels import Bank, Layer, Linear, Scale
from saltern.backends.torch.step import Paging, Step
from saltern.backends.torch.triton.kernels import TritonKernels


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    gating: object = "silu"
    experts: int = 0
    chosen: int = 0
    mxfp4: bool = False
    biases: bool = False
    head_norms: bool = False
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False


MODELS = {
    "llama-3-8b": Shape(4096, 14336, 32, 8, 128),
    "gpt-oss-20b": Shape(
        *(2880, 2880, 64, 8, 64),
        gating=Clamped(1.702, 7.0),
        experts=32,
        chosen=4,
        mxfp4=True,
        biases=True,
        window=128,
        sinks=True,
    ),
    "gemma-2-9b": Shape(3584, 14336, 16, 8, 256, gating="gelu_tanh", window=4096, soft_cap=50.0),
    "phi-3-mini": Shape(3072, 8192, 32, 32, 96, window=2047),
    "qwen3-30b-a3b": Shape(2048, 768, 32, 4, 128, experts=128, chosen=8, head_norms=True),
    "qwen2.5-7b": Shape(3584, 18944, 28, 4, 128, dtype=torch.float16, biases=True),
    "smollm2-135m": Shape(576, 1536, 9, 3, 64),
    "float32": Shape(2048, 8192, 16, 8, 128, dtype=torch.float32),
}
ROWS = [16 << power for power in range(9)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_layer(shape, rows, slices):
    kernels = TritonKernels(shape.dtype, triton.runtime.driver.active.get_current_target().arch)
    hidden = shape.hidden

    def linear(*size):
        bias = empty(*size[:-1]) if shape.biases else None
        if len(size) == 3 and shape.mxfp4:
            codes, scales = (empty(*size[:2], size[2] // n, dtype=torch.uint8) for n in (2, 32))
            return Linear(codes, bias, scales)
        return Linear(empty(*size, dtype=shape.dtype), bias)

    def numbers(*size):
        return empty(*size, dtype=torch.int32)

    paging = Paging(numbers(rows), numbers(slices, 2048))
    step = Step(
        **{name: numbers(rows) for name in ("tokens", "positions", "wanted")},
        starts=numbers(slices + 1),
        lengths=numbers(slices),
        full=paging,
        sliding=paging,
        longest=rows - slices + 1,
    )
    pool = empty(20_000, 32, 2, shape.kv_heads, 16, shape.head_dim, dtype=shape.dtype)
    head_norm = Scale(empty(shape.head_dim), 1e-6) if shape.head_norms else None
    layer = Layer(
        heads=shape.heads,
        keys=pool[:, 0, 0],
        values=pool[:, 0, 1],
        scale=0.1,
        window=shape.window,
        soft_cap=shape.soft_cap,
        sinks=empty(shape.heads) if shape.sinks else None,
        query_norm=head_norm,
        key_norm=head_norm,
    )
    residual = empty(rows, hidden)
    x = kernels.rms_norm(residual, Scale(empty(hidden), 1e-6))
    qkv = kernels.linear(x, linear((shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden))
    queries = kernels.store(qkv, empty(rows, 2, shape.head_dim // 2), layer, step)
    mixed = kernels.attend(queries, layer, step)
    kernels.linear(mixed, linear(hidden, mixed.shape[1]), residual)
    if not shape.experts:
        inner = kernels.gated(x, linear(2 * shape.inner, hidden), shape.gating)
        kernels.linear(inner, linear(hidden, shape.inner), residual)
        return
    bank = Bank(
        gate_up=linear(shape.experts, 2 * shape.inner, hidden),
        down=linear(shape.experts, hidden, shape.inner),
        chosen=shape.chosen,
        renormalize=True,
        gating=shape.gating,
    )
    kernels.experts(x, kernels.linear(x, Linear(empty(shape.experts, hidden))), bank, residual)


def pretend(capability):
    """A driver that can be asked what the GPU is, and nothing else."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # the key of a kernel's compiled variants
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    return patch.object(type(triton.runtime.driver), "active", driver)


def launches(shape, steps):
    """The distinct compiled kernels that steps of (rows, slices) launch, with their options."""
    compiled, run = {}, triton.JITFunction.run

    def only_compile(function, *args, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        compiled[run(function, *args, grid=grid, warmup=True, **options)] = options

    with patch.object(triton.JITFunction, "run", only_compile):
        for rows, slices in steps:
            run_layer(shape, rows, slices)
    return compiled


def describe(kernel, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = _dump("--dump-resource-usage", file.name)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        inner_spills = _inner_spills(_dump("--dump-sass", file.name)) if stack else 0
    ptx, faults = kernel.asm["ptx"], []
    hopper = kernel.metadata.target.arch == 90
    # What compiles for sm_80 should also fit sm_86 and sm_89, which have less than an A100.
    if kernel.metadata.shared > (227 if hopper else 99) * 1024:
        faults.append("needs too much shared memory")
    if inner_spills or stack > 512:
        faults.append("spills registers")
    if re.search(r"(tt\.dot|warp_group_dot) .*f16", kernel.asm["ttgir"]):
        if "mma" not in ptx or (hopper and kernel.name == "multiply" and "wgmma" not in ptx):
            faults.append("misses the matrix unit")
        rings = re.findall(r"local_alloc : .*memdesc<\d+x\d+x\d+x", kernel.asm["ttgir"])
        if len(rings) < 2 + options.get("GATED", 0):
            faults.append("does not prefetch its operands")
    return {
        "kernel": kernel.name,
        "faults": faults,
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack,
        "options": options,
    }


def _dump(what, path):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    options = {"capture_output": True, "text": True, "check": True}
    return subprocess.run([tool, what, path], env={"PATH": str(tool.parent)}, **options).stdout


def _inner_spills(sass):
    """The loads and stores of spilled registers in the shortest loop that multiplies."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", sass)]
    loops = [
        " ".join(text for at, text in code if int(branch[1], 16) <= at <= end)
        for end, last in code
        if (branch := re.search(r"BRA.*0x(\w+)", last))
    ]
    inner = min((loop for loop in loops if re.search("MMA|FFMA", loop)), key=len, default=sass)
    return len(re.findall(r"\b(LDL|STL)\b", inner))


def main(capability, *models):
    faulty = False
    with pretend(int(capability)):
        for model in models or MODELS:
            name, _, rows = model.partition(":")
            steps = [(int(count), 1) for count in (rows.split(",") if rows else ROWS)]
            for found in launches(MODELS[name], steps).items():
                report = describe(*found)
                faulty |= bool(report["faults"])
                print(json.dumps({"model": name, **report}), flush=True)
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
