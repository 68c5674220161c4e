from saltern import LLM
from tests.manual.generate import generated
from tests.manual.pages import ROOT


def test_the_generated_pages_are_up_to_date(tiny_model):
    with LLM(tiny_model) as llm:
        pages = generated(llm)

    stale = [page for page, text in pages.items() if (ROOT / page).read_text() != text]

    assert stale == [], "run: python -m tests.manual.generate"
