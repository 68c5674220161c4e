"""Every example of the manual is run, or checked as far as it can be. See exceptions.py."""

import pytest

from saltern import InvalidOption
from tests.manual.exceptions import COVERED, EXCERPTS, NOT_RUN
from tests.manual.pages import PAGES, ROOT, Block, blocks
from tests.manual.reader import Reader
from tests.manual.stage import Stage


@pytest.fixture(scope="module")
def stage(tmp_path_factory, tiny_model):
    with Stage(tmp_path_factory.mktemp("manual"), tiny_model) as stage:
        yield stage


@pytest.fixture
def reader(stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Reader(stage, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_the_examples_work(reader, page):
    for block in blocks(page):
        print(f"{page}, under {block.heading}:\n{block.code}")  # shown if it fails
        reader.follow(block)


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("sh", "saltern serve --prot 80", "--port"),
        ("sh", "saltern serve \\\n  --quantization int3", "int3"),
        ("sh", "curl 127.0.0.1:8000/v1/completions -d '{\"prompt\": 7}'", "400"),
        ("sh", "echo yes | a-new-program", "nothing checks a-new-program"),
        ("sh", 'pip install ".[gprc]"', "unknown extra"),
        ("sh", "pip install saltern", "not on PyPI"),
        ("sh", "python -m benchmarks.nothing", "no module"),
        ("python", "url = 'http://elsewhere.invalid:8000'", "not ours to dial"),
        ("python", "from saltern import SamplingParams\nSamplingParams(top_q=1)", "top_q"),
        ("bash", "true", "mark code"),
    ],
)
def test_a_wrong_or_unchecked_example_fails(reader, language, code, complaint):
    with pytest.raises((AssertionError, InvalidOption, TypeError), match=complaint):
        reader.follow(Block("docs/new.md", "New", language, code + "\n"))


def test_no_exception_outlives_its_example_or_its_test():
    places = {(block.page, block.heading) for page in PAGES for block in blocks(page)}
    assert {*COVERED, *EXCERPTS, *NOT_RUN} <= places
    for test in COVERED.values():
        file, name = test.split("::")
        assert f"def {name}(" in (ROOT / file).read_text(), test
