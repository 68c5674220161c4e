"""A request that brings down a real worker process, under the real supervisor."""

import asyncio

import pytest

from saltern import LLM
from saltern.contracts.errors import EngineError
from tests.engine.rig import make_request
from tests.transport.hosting import collect_all, run, wait_for

# Python runs this as a worker starts. A prompt's first token picks what its 30th position does.
DEFECT = """
import ctypes, resource, time
from saltern.backends.cpu.runner import CpuRunner
from saltern.engine import core

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sound = CpuRunner.forward
FAULTS = {1: lambda: ctypes.string_at(0), 2: lambda: 1 / 0, 3: lambda: time.sleep(600)}

def forward(self, slices):
    for piece in slices:
        if piece.tokens[0] in FAULTS and piece.start <= 30 < piece.stop:
            FAULTS[piece.tokens[0]]()
    sound(self, slices)

def add_drafts(step, *rest, sound=core.add_drafts):
    if any(piece.tokens[0] == 4 and piece.stop > 30 for piece in step.slices):
        raise IndexError
    sound(step, *rest)

CpuRunner.forward, core.add_drafts = forward, add_drafts
"""


@pytest.fixture(scope="module")
def llm(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defect")
    (folder / "sitecustomize.py").write_text(DEFECT)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)  # a worker gets this process's path
        with LLM(tiny_model, engine_in_worker_process=True, threads=1, hang_timeout=1) as llm:
            yield llm


@pytest.mark.parametrize(
    ("first_token", "cause"),
    [(1, "SIGSEGV"), (2, "status 1"), (3, "no sign of life"), (4, "status 1")],
    ids=["signal", "exception", "hang", "exception in planning"],
)
def test_a_request_that_ends_the_worker_twice_fails_alone(llm, first_token, cause):
    innocents = [make_request(5 + i, n=1 + i, max_tokens=60, seed=i) for i in range(3)]
    expected = [answer.exact() for answer in run(collect_all(llm.engine, innocents))]
    restarts = llm.served.monitor.processes().engine_restarts
    culprit = make_request([first_token] * 20, max_tokens=60)

    error, *answers = run(collect_all(llm.engine, [culprit, *innocents]))

    assert type(error) is EngineError and cause in str(error)
    assert [answer.exact() for answer in answers] == expected
    assert llm.served.monitor.processes().engine_restarts == restarts + 2
    assert asyncio.run(llm.engine.health()).ok and llm.fatal_error is None


def test_a_step_that_hangs_is_unhealthy_until_its_engine_is_replaced(llm):
    processes = llm.served.monitor.processes
    restarts = processes().engine_restarts

    async def main():
        stream, seen = llm.engine.generate(make_request([3] * 40)), []
        await anext(stream)
        while processes().engine_restarts == restarts:
            if not (health := await llm.engine.health()).ok:
                seen.append(health.detail)
            await asyncio.sleep(0.005)
        await stream.aclose()
        return seen

    assert "stuck" in run(main())[0]
    wait_for(lambda: llm.health_generate().ok)
