import pytest

from tests.released import observe


@pytest.fixture(scope="module", params=observe.RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder with one release's fixtures."""
    return request.param


@pytest.fixture
def product(release, tmp_path):
    """Today's code, with the release's configuration, tokens, recording and agent state."""
    with observe.installed(release, tmp_path / "site") as product:
        yield product
