from contextlib import closing

import pytest

from saltern.formats.media.reader import MediaReader


@pytest.fixture(scope="session")
def reader():
    with closing(MediaReader()) as reader:
        yield reader
