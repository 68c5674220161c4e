import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.engine.conftest import alone, make_rig, model, model_of, target, vocabulary
from tests.transport.hosting import Site

__all__ = ["alone", "make_rig", "model", "model_of", "target", "vocabulary"]


@pytest.fixture
def make_site(make_rig):
    with ExitStack() as stack:

        def make(**options):
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for a socket
            return stack.enter_context(closing(Site(Path(folder), make_rig, **options)))

        yield make


@pytest.fixture
def site(make_site):
    return make_site()
