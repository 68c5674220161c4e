"""The arithmetic behind published figures. Nothing here takes a timing."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.chart import draw
from benchmarks.compare import lags
from benchmarks.quality import judge, spread_windows
from benchmarks.shared.contenders import CONTENDERS, Setup
from benchmarks.shared.results import Results, latest_runs
from saltern.launch.commands.bench.timing import BenchError

SETUP = Setup(model="a<b", threads=2)
BY_NAME = {contender.name: contender for contender in CONTENDERS}


def saved(path, run, *timings):
    for number, contender, wall_s in timings:
        outcome = {"wall_s": wall_s} if wall_s else {"error": "did not start"}
        record = {"round": number, "contender": contender, "workload": "single", **outcome}
        Results(run, "cpu", SETUP).save(record, path)
    return latest_runs(path)["cpu", SETUP]


def test_the_fastest_peer_with_as_many_bits_counts(tmp_path):
    results = saved(
        tmp_path / "results",
        "now",
        (1, "saltern-int8", 2.0),
        (1, "llama-q8_0", 5.0),
        (1, "openvino-int8", 6.0),
        (1, "llama-q4_0", 1.0),
        (2, "saltern-int8", 3.0),
        (2, "openvino-int8", 4.0),
    )

    race = results.race(CONTENDERS, 8, "single")
    assert (race.speed_up, race.peer) == (2.0, "openvino-int8")
    assert results.race(CONTENDERS, 4, "single") is None
    labels = [element.text for element in ElementTree.fromstring(draw([results]))]
    assert "2.00" in labels and results.title in labels


def test_only_a_peer_far_behind_the_best_one_is_dropped(tmp_path):
    walls_s = {"saltern": 9.0, "openvino-fp16": 2.0, "llama-bf16": 2.5, "llama-f16": 2.7}
    timings = [(1, name, wall_s) for name, wall_s in (walls_s | {"llama-q4_0": 0.5}).items()]
    results = saved(tmp_path / "results", "now", *timings)

    assert [name for name in walls_s if lags(results, BY_NAME[name], "single")] == ["llama-f16"]


def test_a_resumed_run_lacks_its_failures_and_the_timings_of_older_runs(tmp_path):
    saved(tmp_path / "results", "before", (1, "llama-bf16", 1.0))
    results = saved(tmp_path / "results", "now", (1, "saltern", 2.0), (1, "llama-f16", None))

    kept = [name for name, each in BY_NAME.items() if results.has(each, "single", 1)]
    assert kept == ["saltern"]
    assert not results.has(BY_NAME["saltern"], "single", 2)
    assert "| llama-f16 | failed | not run |" in results.time_table(CONTENDERS, ["single", "n8"])


def test_timing_again_replaces_even_a_better_time(tmp_path):
    timings = (1, "saltern", 2.0), (2, "saltern", 1.0), (1, "saltern", 3.0)
    results = saved(tmp_path / "results", "now", *timings)

    assert results.fastest(CONTENDERS, "single") == (3.0, "saltern")


def test_divergence_is_from_the_reference_and_ignores_a_shift():
    reference = np.log(np.array([[[0.75, 0.25], [0.9, 0.1]]], np.float32))
    logits = np.log(np.array([[[0.4, 0.6], [0.9, 0.1]]], np.float32)) + 7

    quality = judge(reference, logits, 0)

    first = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    assert quality.divergence == pytest.approx(first / 2, abs=1e-6)
    assert quality.same_top == 0.5


def test_windows_never_overlap():
    assert spread_windows(list(range(11)), 2, 3).tolist() == [[0, 1, 2], [5, 6, 7]]
    with pytest.raises(BenchError, match="12 are needed"):
        spread_windows(list(range(11)), 2, 6)
