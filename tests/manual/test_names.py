"""What the manual points to exists: pages, headings, flags, files and folders."""

import os
import re
import tomllib
from urllib.parse import urlsplit

import pytest

from saltern.contracts.option_kinds import Switch
from saltern.launch.options.commands import COMMANDS
from tests.manual.exceptions import OTHER_FLAGS
from tests.manual.pages import PAGES, ROOT, anchors, code_spans, links

SOURCE = ROOT / "src/saltern"
PEERS_FLAGS = "docs/moving.md"  # its table is generated from the flags that the parser knows


def relative_links(page):
    for url in map(urlsplit, links(page)):
        if not url.scheme:
            folder = (ROOT / page).parent
            yield os.path.relpath(folder / url.path, ROOT) if url.path else page, url.fragment


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in relative_links(page)
        if not (ROOT / target).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = ["README.md"]
    for page in reached:
        reached += {to for to, _ in relative_links(page) if to in PAGES and to not in reached}
    assert sorted(reached) == sorted(PAGES)


def test_every_flag_exists():
    """test_examples.py checks those in examples, each against its own command."""
    options = [option for command in COMMANDS.values() for option in command.options.values()]
    known = {"--help", "--help-all", "--version", *(option.flag for option in options)}
    known |= {f"--no-{option.flag[2:]}" for option in options if isinstance(option.kind, Switch)}
    for tool in [
        ROOT / "tests/conftest.py",
        *ROOT.glob("benchmarks/**/*.py"),
        *ROOT.glob("examples/*.py"),
    ]:
        known |= set(re.findall(r'["\s](--[a-z][\w-]*)', tool.read_text()))
    named = {
        flag
        for page in PAGES
        for span in code_spans(page)
        for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*+(?<!-)", span)
        if flag not in known and page != PEERS_FLAGS
    }
    assert named == OTHER_FLAGS


def test_every_file_that_is_named_exists():
    files = [
        f"/{path.relative_to(ROOT)}"
        for folder in ("src/saltern", "tests", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*.*")
    ]
    missing = [
        f"{page}: {name}"
        for page in PAGES
        for span in code_spans(page)
        for name in re.findall(r"[\w/]+\.(?:py|c)\b", span)
        if not any(file.endswith(f"/{name}") for file in files)
    ]
    assert missing == []


@pytest.fixture
def folders_by_layer():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Folders\n")[2]
    rows = [
        re.findall(r"`([\w/]+)/`", row) for row in section.splitlines() if row.startswith("| `")
    ]
    return {layer: inner for layer, *inner in rows}


def test_the_architecture_names_exactly_the_folders(folders_by_layer):
    named = {f"{layer}/{name}" for layer, inner in folders_by_layer.items() for name in inner}
    files = (path for path in SOURCE.rglob("*.*") if path.suffix != ".pyc")
    folders = {str(path.parent.relative_to(SOURCE)) for path in files} - {"."}
    existing = {re.sub(r"(/console)/.*", r"\1", folder) for folder in folders}  # a page's assets
    assert {*named, *folders_by_layer} == existing


def test_the_architecture_orders_the_layers_as_the_linter_does(folders_by_layer):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    assert [each["layers"] for each in contracts if "layers" in each] == [list(folders_by_layer)]
