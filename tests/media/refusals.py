from contextlib import contextmanager

import pytest

from saltern.contracts.errors import InvalidRequest

PART = "messages[0].content[1]"


@contextmanager
def refused(match):
    with pytest.raises(InvalidRequest, match=match) as caught:
        yield caught
    assert caught.value.param == PART
    assert str(caught.value).startswith(PART + ": ")
