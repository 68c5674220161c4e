"""What users depend on is neither removed nor changed. See surface.py."""

import pytest

from saltern import LLM
from tests.api.surface import current, recorded

PARTS = ["python", "routes", "flags"]


@pytest.fixture(scope="module")
def surface(tiny_model):
    with LLM(tiny_model) as llm:
        return current(llm)


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_removed_or_changed(surface, part):
    assert sorted(recorded(part) - surface[part]) == [], "these promises to users are broken"


@pytest.mark.parametrize("part", PARTS)
def test_additions_are_recorded(surface, part):
    assert sorted(surface[part] - recorded(part)) == [], "run: python -m tests.api.surface"
