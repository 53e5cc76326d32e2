import pytest

from healthguard.controller.http import webui


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(webui, "PICTURE_LASTS", 0)
