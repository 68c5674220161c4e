"""One server on the tiny model and one on a trained model, checked after every test."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import pytest

from saltern import LLM
from saltern.frontends.served import ServedModel
from tests.http.serving import (
    COMPLETIONS,
    CONTEXT,
    NAME,
    ODD_TENANT,
    SLOTS,
    Server,
    serve,
    wait_until,
)


@pytest.fixture(scope="session")
def tiny_served(tiny_model: Path) -> Iterator[ServedModel]:
    with LLM(
        tiny_model, served_model_name=NAME, max_model_len=CONTEXT, max_num_seqs=SLOTS, threads=1
    ) as llm:
        yield llm.served


@pytest.fixture(scope="session")
def smol_served(smol: Path) -> Iterator[ServedModel]:
    with LLM(smol, served_model_name="smol", max_model_len=4096, kv_cache_size="256MiB") as llm:
        yield llm.served


@pytest.fixture(scope="session")
def tenants_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    path.write_text(f'[tenants]\nacme.key = "key-a"\n{json.dumps(ODD_TENANT)}.key = "key-b"\n')
    return path


@pytest.fixture(scope="module")
def tiny_server(tiny_served: ServedModel) -> Iterator[Server]:
    with serve(tiny_served) as server:
        yield server


@pytest.fixture(scope="module")
def smol_server(smol_served: ServedModel) -> Iterator[Server]:
    with serve(smol_served) as server:
        yield server


@pytest.fixture
def server(tiny_server: Server) -> Iterator[Server]:
    yield tiny_server
    check_unharmed(tiny_server)


@pytest.fixture
def trained(smol_server: Server) -> Iterator[Server]:
    yield smol_server
    check_unharmed(smol_server)


@pytest.fixture(autouse=True)
def quiet_log(caplog: pytest.LogCaptureFixture) -> Iterator[None]:
    """No client, however it behaves, makes the server log a warning."""
    yield
    noise = [
        record.getMessage()
        for record in caplog.get_records("call") + caplog.records
        if record.levelno >= logging.WARNING and not record.name.startswith("saltern.launch")
    ]
    assert noise == []


def check_unharmed(server: Server) -> None:
    wait_until(server.is_idle)
    assert server.reply(COMPLETIONS, prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
