import pytest

from tests.support.cohorts import small_job
from tests.support.commands import run


@pytest.fixture(scope="session")
def schedule():
    """Long enough to be interrupted on the way."""
    return {"steps": 60, "checkpoint_every": 4, "validate_every": 30}


@pytest.fixture(scope="session")
def local_run(small_store, schedule, tmp_path_factory):
    output = tmp_path_factory.mktemp("local")
    run(small_job(small_store.url, output, pretrain=schedule), "pretrain")
    return output
