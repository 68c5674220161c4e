"""A tier reuses another's object only for a source that means the same under both."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "src/saltern/backends/cpu/csrc").glob("*.c"))
TIER = re.compile(
    r"add_tier\((?P<name>\w+)(?: EXTENDS (?P<base>\w+))?\s+DEFINES (?P<defines>(?:TIER_\w+\s*)+)"
    r"[^)]*?(?:CHANGES (?P<changes>[^)]*))?\)"
)
TIERS = {each["name"]: each for each in TIER.finditer((ROOT / "CMakeLists.txt").read_text())}
INLINE = re.compile(r"static inline __attribute__\(\(always_inline\)\)[^(]*?(\w+)\(")


def defines(tier):
    base = TIERS[tier]["base"]
    return (defines(base) if base else []) + TIERS[tier]["defines"].split()


def declarations(code):
    depth = start = 0
    for mark in re.finditer(r"[{};]", code):
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if depth == 0:
            yield " ".join(code[start : mark.end()].split())
            start = mark.end()


def meaning(code):
    """The declarations, without the inline functions that nothing reaches."""
    kept, inline = [], {}
    for declaration in declarations(code):
        if function := INLINE.match(declaration):
            inline[function[1]] = declaration
        else:
            kept.append(declaration)
    for declaration in kept:  # which grows
        kept += [inline.pop(word) for word in re.findall(r"\w+", declaration) if word in inline]
    return kept


@pytest.fixture(scope="module")
def meanings(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    # Empty system headers are quick, and let any machine preprocess any tier.
    headers = tmp_path_factory.mktemp("headers")
    for source in SOURCES[0].parent.glob("*.[ch]"):
        for name in re.findall(r"#include <(.+)>", source.read_text()):
            (headers / name).parent.mkdir(parents=True, exist_ok=True)
            (headers / name).touch()

    @cache
    def of(tier):
        command = ["cc", "-E", "-P", "-I", headers, *(f"-D{name}" for name in defines(tier))]
        return {
            source.stem: meaning(subprocess.check_output([*command, source], text=True))
            for source in SOURCES
        }

    return of


@pytest.mark.parametrize("tier", [name for name, each in TIERS.items() if each["base"]])
def test_a_tier_compiles_the_sources_that_it_changes(meanings, tier):
    own, inherited = meanings(tier), meanings(TIERS[tier]["base"])

    changed = [part for part in own if own[part] != inherited[part]]

    assert changed == TIERS[tier]["changes"].split()
