"""The webhook's signature, as a receiver checks it with the manual's own code."""

import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from healthguard.adapters.notifiers.webhook import WebhookSettings
from healthguard.model.errors import UserError
from tests.standins.webhook import Webhook
from tests.store.samples import message

MANUAL = (Path(__file__).parents[2] / "docs/notifiers.md").read_text()


async def test_the_manuals_code_takes_our_requests_and_no_others(tmp_path, monkeypatch):
    receiver = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], receiver)
    genuine = receiver["is_from_healthguard"]
    (tmp_path / "secret").write_text("hunter2\n")
    monkeypatch.setenv("TEST_HOOK_SECRET", "other")
    with Webhook() as desk:
        for settings in ({"secret_file": tmp_path / "secret"}, {"secret_env": "TEST_HOOK_SECRET"}, {}):
            await WebhookSettings(type="webhook", url=desk.url, **settings).build().send(message(summary="93 °C"))
    assert [genuine(b"hunter2", one.headers, one.body) for one in desk.requests] == [True, False, False]
    assert [genuine(b"other", one.headers, one.body) for one in desk.requests] == [False, True, False]
    headers, body = dict(desk.requests[0].headers), desk.requests[0].body
    assert not genuine(b"hunter2", headers, body.replace(b"firing", b"resolved"))
    later = str(int(headers["X-Healthguard-Timestamp"]) + 1)
    assert not genuine(b"hunter2", headers | {"X-Healthguard-Timestamp": later}, body)
    receiver["time"] = SimpleNamespace(time=lambda: time.time() + 301)
    assert not genuine(b"hunter2", headers, body)


def test_a_secret_must_be_there_and_given_once(tmp_path):
    hook = {"type": "webhook", "url": "http://127.0.0.1:1/", "secret_file": tmp_path / "absent"}
    with pytest.raises(UserError, match="cannot read secret_file"):
        WebhookSettings(**hook).build()
    with pytest.raises(ValidationError, match="only one of `secret_file`"):
        WebhookSettings(**hook, secret_env="SECRET")
