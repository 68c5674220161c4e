"""The kernels' tests pass under AddressSanitizer and UBSan.

Only this CPU's best tier is checked, unless SANITIZE_TIERS names others or is `all`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from saltern.backends.cpu.library import available_tiers

ROOT = Path(__file__).parents[2]
ASKED = os.environ.get("SANITIZE_TIERS", available_tiers()[-1])
TESTS = (  # none of them imports torch, which would take longer than they do
    "tests/backends/test_adapters.py",
    "tests/backends/test_capacity.py",
    "tests/backends/test_cross_attention.py",
    "tests/backends/test_encoder.py",
    "tests/backends/test_experts.py",
    "tests/backends/test_kernels.py",
    "tests/backends/test_operations.py",
    "tests/backends/test_sampler.py",
    "tests/backends/test_tower.py",
    "tests/backends/test_window_blocks.py",
    "tests/backends/test_portable.py::test_each_tier_gives_the_same_bits_in_every_format",
    "tests/backends/test_portable.py::test_portable_arithmetic_has_one_fingerprint",
)
# Runs a step after making the buffers, or one part of the workspace, too small for it.
OVERRUN = """
import sys
from dataclasses import replace
from pathlib import Path

import tests.backends.sanitized
from saltern.backends.cpu.plan import Plan
from tests.backends.driving import load, random_tokens, run_alone

buffers, shape = Plan.buffers, Plan.shape

def without_operand(*arguments):
    smaller = shape(*arguments)
    smaller.max_inputs = 0
    return smaller

if sys.argv[1] == "buffers":
    Plan.buffers = lambda plan, capacity: buffers(plan, replace(capacity, max_rows=8))
else:
    Plan.shape = without_operand
with load(Path("tests/formats/samples/llama-Q8_0.gguf")) as runner:
    run_alone(runner, random_tokens(9, seed=0))
"""


def runtime(name):
    path = Path(subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip())
    if not path.is_absolute():
        pytest.skip(f"needs GCC's {name}")
    return str(path)


@pytest.fixture(scope="module", params=available_tiers() if ASKED == "all" else ASKED.split())
def sanitized_python(request, tmp_path_factory):
    if not all(map(shutil.which, ("gcc", "cmake", "make"))):
        pytest.skip("needs gcc, cmake and make")
    # Python is not built with the sanitizer, so that must load first, and C++'s runtime with it.
    preloaded = [runtime("libasan.so"), runtime("libstdc++.so.6")]
    tier, build = request.param, tmp_path_factory.mktemp("sanitized")
    settings = ("-DSANITIZE=ON", "-DCMAKE_C_COMPILER=gcc")
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *settings], check=True)
    subprocess.run(["cmake", "--build", build, "--target", tier, "--parallel", "2"], check=True)
    environment = os.environ | {
        "SANITIZED_KERNELS": str(build / f"kernels-{tier}.so"),
        "LD_PRELOAD": " ".join(preloaded),
        "PYTHONMALLOC": "malloc",  # so that the arrays which Python lends are guarded too
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def test_the_kernels_pass_their_tests(sanitized_python):
    # A report ends the process, so pytest must not be holding its file descriptors' output.
    options = ("-p", "tests.backends.sanitized", "-p", "no:cacheprovider", "--capture=sys", "-v")
    # Python itself is several times slower here, so it imports no plugin that it can do without.
    plugins = ("--disable-plugin-autoload", "-p", "xdist.plugin")
    result = sanitized_python("-m", "pytest", *options, *plugins, *TESTS)

    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:2500]


@pytest.mark.parametrize(
    ("memory", "report"), [("buffers", "heap-buffer-overflow"), ("workspace", "use-after-poison")]
)
def test_an_overrun_would_be_seen(sanitized_python, memory, report):
    result = sanitized_python("-c", OVERRUN, memory)

    assert result.returncode != 0
    assert f"AddressSanitizer: {report}" in result.stderr
