import pytest

from tests.end_to_end.conftest import guard  # noqa: F401
from tests.faults.fleet import Fleet


@pytest.fixture
def fleet(guard, kubernetes, slurm):  # noqa: F811
    """Its controller has yet to be started."""
    with Fleet(guard, kubernetes, slurm) as fleet:
        yield fleet
