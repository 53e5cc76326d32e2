import pytest

from tests.access.support import TOKENS
from tests.controller.rig import running


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in ("HEALTHGUARD_CONTROLLER", "HEALTHGUARD_TOKEN_FILE", "HEALTHGUARD_CA_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def rig(tmp_path):
    async with running(tmp_path, tokens=TOKENS) as rig:
        yield rig
