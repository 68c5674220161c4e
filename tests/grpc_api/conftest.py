from tests.fleet.conftest import fleet

__all__ = ["fleet"]
