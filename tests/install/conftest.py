import logging

import pytest
import structlog

from tests.cli.conftest import cli

__all__ = ["cli"]


@pytest.fixture(autouse=True)
def logging_as_before(monkeypatch):
    """`uninstall` points the log at this test's standard error."""
    before = structlog.get_config()
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    structlog.configure(**before)
