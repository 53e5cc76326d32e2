import pytest

from healthguard.features.webui import route as webui


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(webui, "STATE_LASTS", 0)
