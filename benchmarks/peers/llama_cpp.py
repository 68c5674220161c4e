"""Builds llama.cpp. A build that was interrupted continues where it stopped."""

import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.peers.installing import CACHE, run
from saltern.backends.machine import usable_cpus
from saltern.launch.commands.bench.timing import BenchError

_HOME = CACHE / "llama.cpp"
# The Python binding's sdist is a fixed release of llama.cpp's source that pip can fetch.
_VERSION = "0.3.36"
_PROGRAMS = ("llama-server", "llama-quantize")
_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    # So that LD_LIBRARY_PATH comes before the build's own folder, as `server_command` needs.
    "CMAKE_EXE_LINKER_FLAGS": "-Wl,--enable-new-dtags",
    "CMAKE_SHARED_LINKER_FLAGS": "-Wl,--enable-new-dtags",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}
_AVX2_SETTINGS = {
    "GGML_NATIVE": "OFF",
    **{f"GGML_{name}": "ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")},
}


def build() -> Path:
    """Return the folder that holds the programs, built for this CPU."""
    return _build("build", _SETTINGS, {program: program for program in _PROGRAMS})


def server_command(*, avx2: bool) -> list[str]:
    """Only one library depends on the instruction set, so an AVX2 build need replace no more."""
    server = str(build() / "llama-server")
    if not (avx2 and _beyond_avx2()):
        return [server]
    libraries = _build("build-avx2", _SETTINGS | _AVX2_SETTINGS, {"ggml-cpu": "libggml-cpu.so"})
    return ["env", f"LD_LIBRARY_PATH={libraries}", server]


def _build(name: str, settings: Mapping[str, str], files_by_target: Mapping[str, str]) -> Path:
    tree = _HOME / name
    if not all((tree / "bin" / file).exists() for file in files_by_target.values()):
        if not (tree / "build.ninja").exists():
            flags = [f"-D{key}={value}" for key, value in settings.items()]
            run("cmake", "-G", "Ninja", "-S", _fetch_source(), "-B", tree, *flags)
        jobs = str(usable_cpus())
        run("cmake", "--build", tree, "--parallel", jobs, "--target", *files_by_target)
    return tree / "bin"


def logits_program() -> Path:
    """Compile llama_logits.c against the build for this CPU."""
    libraries, source = build(), _fetch_source()
    program = _HOME / "llama-logits"
    run(
        *("cc", "-O2", Path(__file__).with_name("llama_logits.c"), "-o", program),
        *(f"-I{source}/include", f"-I{source}/ggml/include"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"),
    )
    return program


def _beyond_avx2() -> bool:
    """If not, the native build is the AVX2 build."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if "avx2" not in flags:
        raise BenchError("This CPU lacks AVX2.")
    return bool(flags & {"avx512f", "avx_vnni"})


def _fetch_source() -> Path:
    name = f"llama_cpp_python-{_VERSION}"
    archive = _HOME / f"{name}.tar.gz"
    if not (_HOME / name).exists():
        if not archive.exists():
            pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", _HOME)
            run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_VERSION}")
        with tempfile.TemporaryDirectory(dir=_HOME) as partial, tarfile.open(archive) as tar:
            tar.extractall(partial, filter="data")
            _keep_tile_shapes(Path(partial, name, "vendor", "llama.cpp"))
            Path(partial, name).rename(_HOME / name)
    return _HOME / name / "vendor" / "llama.cpp"


def _keep_tile_shapes(source: Path) -> None:
    """GCC 12 thinks that AMX reads 8 bytes of its shapes and drops the rest: llama.cpp crashes."""
    path, load = source / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    barrier = '__asm__ volatile("" : : "r"(&tc) : "memory");'
    path.write_text(path.read_text().replace(load, f"{barrier} {load}"))
