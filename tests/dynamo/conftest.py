import pytest

from saltern import LLM
from tests.dynamo.cluster import PACKAGES, Cluster


@pytest.fixture(scope="module")
def new_cluster(tiny_model, tmp_path_factory):
    if not PACKAGES.is_dir():
        pytest.skip("Dynamo is not installed: run .ci/install-dynamo")
    return lambda **settings: Cluster(tiny_model, tmp_path_factory.mktemp("dyn"), **settings)


@pytest.fixture(scope="module")
def llm(tiny_model):
    """Gives the answers that a cluster must give."""
    with LLM(tiny_model, threads=1) as llm:
        yield llm
