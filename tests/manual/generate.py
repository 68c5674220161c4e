"""Rewrites the manual's generated pages:

.venv/bin/python -m tests.manual.generate
"""

from saltern import LLM
from tests.manual import option_pages
from tests.manual.pages import ROOT
from tests.manual.route_page import route_page
from tests.tiny import SMOL


def generated(llm: LLM) -> dict[str, str]:
    """Each page's whole text, by its path. Any model gives the same."""
    return {"docs/reference/routes.md": route_page(llm.served), **option_pages.pages()}


if __name__ == "__main__":
    with LLM(SMOL) as llm:
        for page, text in generated(llm).items():
            (ROOT / page).write_text(text)
