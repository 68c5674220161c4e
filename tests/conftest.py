"""Fixtures that every test folder shares."""

import gc
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from saltern.formats.hub import find_model
from tests.tiny import SMOL, make_tiny


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--all-backends", action="store_true", help="run every case of the tests marked parity"
    )
    parser.addoption("--gpu", action="store_true", help="let the tests see this machine's GPU")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("numprocesses"):  # torch's idle threads would spin on the others' cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not config.getoption("--gpu"):  # or every test that names no device would take it
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for marker in (
        "parity(*families): with --all-backends, also on torch, and on these families on both",
        "always(*families): without --all-backends, its first case on torch for each of these",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Iterator[None]:
    """Collecting imports torch, transformers and the clients: millions of objects that all stay.

    Unless they are frozen, each full collection walks them, and every server here asks for some.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def packed_weight_cache(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Path]:
    """Keep packed weights out of the user's own cache. The workers of one run share theirs."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "saltern-cache"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SALTERN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def smol() -> Path:
    """The folder of SmolLM2-135M-Instruct, downloaded on first use."""
    return find_model(SMOL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random two-layer Llama with SmolLM2's tokenizer and template, and 512 positions."""
    return make_tiny(tmp_path_factory.mktemp("tiny-llama"))
