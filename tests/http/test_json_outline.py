"""The limits on JSON hold however a body is cut into chunks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_JSON_DEPTH
from saltern.frontends.http.wire.json_text import Outline

texts = st.text('\\"[]{},é', max_size=6)
documents = st.recursive(
    texts | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=12,
)


def children(value):
    return list(value.values()) if isinstance(value, dict) else value


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, children(value)), default=0)


def leaves(value):
    return max(1, sum(map(leaves, children(value)))) if isinstance(value, list | dict) else 1


@settings(derandomize=True, deadline=None, max_examples=200)
@given(document=documents, chunk=st.integers(1, 9))
def test_outline_agrees_with_the_parsed_document(document, chunk):
    def outline(total_depth):
        wraps = total_depth - depth(document)
        data = ("[" * wraps + json.dumps(document, ensure_ascii=False) + "]" * wraps).encode()
        result = Outline()
        for start in range(0, len(data), chunk):
            result.feed(data[start : start + chunk])
        return result

    assert outline(MAX_JSON_DEPTH).values == leaves(document)
    with pytest.raises(InvalidRequest, match="levels deep"):
        outline(MAX_JSON_DEPTH + 1)
