"""Every tier gives the scalar tier's bits, in every format. NEON runs under QEMU."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from saltern.backends.cpu.library import kernels_path
from tests.backends.driving import load, random_tokens, run_alone

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "src/saltern/backends/cpu/csrc"
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def checksums(library, folder, compiler=None, launcher=()):
    source, program = Path(__file__).with_name("checksums.c"), folder / library.stem
    compiler = compiler or os.environ.get("CC", "cc")
    run(compiler, "-std=c11", "-ffp-contract=off", "-I", SOURCES, source, library, "-o", program)
    return run(*launcher, program).splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = checksums(kernels_path("scalar"), tmp_path_factory.mktemp("scalar"))
    assert len({line.split()[-1] for line in lines}) == 23
    return lines


def test_each_tier_gives_the_same_bits_in_every_format(tier, expected, tmp_path):
    assert checksums(kernels_path(tier), tmp_path) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON runs natively on Arm")
@pytest.mark.skipif(
    not all(map(shutil.which, (CROSS_COMPILER, EMULATOR, "cmake", "make"))),
    reason="needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user, cmake and make",
)
def test_neon_gives_the_same_bits_in_every_format(expected, tmp_path):
    target = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "C_COMPILER": CROSS_COMPILER}
    run("cmake", "-S", ROOT, "-B", tmp_path, *(f"-DCMAKE_{k}={v}" for k, v in target.items()))
    run("cmake", "--build", tmp_path, "--target", "neon", "--parallel", "2")
    libc = Path(run(CROSS_COMPILER, "-print-file-name=libc.so.6").strip()).resolve()
    launcher = (EMULATOR, "-cpu", "neoverse-n1", "-L", libc.parents[1])
    assert checksums(tmp_path / "kernels-neon.so", tmp_path, CROSS_COMPILER, launcher) == expected


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_portable_arithmetic_has_one_fingerprint(awkward, tier, quantization, monkeypatch):
    def answer():
        with load(awkward, quantization=quantization, arithmetic="portable") as runner:
            return runner.fingerprint, run_alone(runner, random_tokens(70, seed=1)).tobytes()

    on_this_tier = answer()
    monkeypatch.setenv("SALTERN_CPU_TIER", "scalar")
    assert on_this_tier == answer()
