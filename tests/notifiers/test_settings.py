import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field, TypeAdapter, ValidationError

from healthguard.adapters.notifiers.pagerduty import PagerDutySettings
from healthguard.adapters.notifiers.webhook import WebhookSettings
from healthguard.model.errors import UserError
from healthguard.model.findings import Severity

ENTRY = TypeAdapter(Annotated[PagerDutySettings | WebhookSettings, Field(discriminator="type")])
PAGER = {"type": "pagerduty", "routing_key_file": "pd.key", "url": "http://127.0.0.1:1/v2/enqueue"}
HOOK = {"type": "webhook", "url": "http://127.0.0.1:1/hook"}


def read(entry, folder=Path("site"), **changes):
    return ENTRY.validate_python(entry | changes, context={"folder": folder})


def test_each_type_has_its_own_default_severities():
    assert read(PAGER).severity == [Severity.PAGE]
    assert read(HOOK).severity == [Severity.TICKET, Severity.PAGE]


def test_one_severity_needs_no_list():
    assert read(PAGER, severity="ticket").severity == [Severity.TICKET]


@pytest.mark.parametrize(
    ("entry", "changes", "expected"),
    [
        (HOOK, {"severity": ["page", "info"]}, "nobody is told about `info`"),
        (HOOK, {"severity": []}, "would get nothing"),
        (HOOK, {"severity": "pages"}, "did you mean 'page'"),
        (HOOK, {"timeout": 5}, "has no unit"),
        (HOOK, {"timeout": "0s"}, "longer than 0"),
        (HOOK, {"url": "desk/hook"}, "not a URL"),
        (HOOK, {"url": "http://127.0.0.1:port/"}, "not a URL"),
        (HOOK, {"url": None}, "exactly one of `url` and `url_file`"),
        (HOOK, {"url_file": "hook.url"}, "exactly one of `url` and `url_file`"),
        (HOOK, {"headers": {"X-Team:": "a"}}, "one word"),
        (HOOK, {"headers": {"X-Team": "a\r\nX-Other: b"}}, "must be one line"),
        (HOOK, {"headers": {"Content-Length": "1"}}, "cannot be set"),
        (HOOK, {"headers": {"authorization": "x"}, "token_file": "token"}, "only one of `token_file`"),
        (HOOK, {"url": "http://me:pw@127.0.0.1:1/", "token_file": "token"}, "only one of `token_file`"),
        (PAGER, {"routing_key_file": None}, "exactly one of `routing_key_file`"),
        (PAGER, {"routing_key_env": "KEY"}, "exactly one of `routing_key_file`"),
        (PAGER, {"routing_key_file": None, "routing_key_env": "0f" * 16}, "not the key itself"),
    ],
)
def test_mistakes_are_named(entry, changes, expected):
    with pytest.raises(ValidationError, match=expected):
        read(entry, **changes)


def test_a_url_is_never_quoted():
    with pytest.raises(ValidationError) as caught:
        WebhookSettings(type="webhook", url="htp://127.0.0.1/hunter2")
    settings = read(HOOK, url="http://127.0.0.1:1/hunter2", headers={"X-Key": "hunter2"})
    assert "hunter2" not in f"{caught.value} {settings!r} {settings.channel}"


def test_a_name_is_the_channel():
    assert read(HOOK, name="desk").channel == "desk"


def test_an_unnamed_channel_never_changes_because_outboxes_hold_it():
    assert (read(PAGER).channel, read(HOOK).channel) == ("pagerduty-3103848e", "webhook-2e8fa35d")


def test_the_channel_ignores_all_but_the_destination():
    assert read(PAGER, Path("/etc/healthguard"), severity="ticket", timeout="1s").channel == read(PAGER).channel
    assert read(PAGER, routing_key_file="./pd.key").channel == read(PAGER).channel
    assert read(HOOK, url="http://me:pw@127.0.0.1:1/hook").channel == read(HOOK).channel


def test_different_destinations_are_different_channels():
    entries = [
        read(PAGER, routing_key_file="ops/key"),
        read(PAGER, routing_key_file="research/key"),
        read(PAGER, routing_key_file=None, routing_key_env="KEY"),
        read(HOOK),
        read(HOOK, url=HOOK["url"] + "?team=ops"),
        read(HOOK, url=None, url_file="hook.url"),
    ]
    assert len({entry.channel for entry in entries}) == len(entries)


@pytest.mark.parametrize(
    ("entry", "content", "expected"),
    [
        (PAGER | {"routing_key_file": "file"}, None, "cannot read routing_key_file .*: No such file"),
        (PAGER | {"routing_key_file": "file"}, "\ufeff \r\n", "is empty"),
        (PAGER | {"routing_key_file": "file"}, "key: hunter2", "the secret alone"),
        (PAGER | {"routing_key_file": "file"}, "hunter2" * 10_000, "too large"),
        (PAGER | {"routing_key_file": None, "routing_key_env": "NO_SUCH_KEY"}, None, "NO_SUCH_KEY .* is not set"),
        (HOOK | {"token_file": "file"}, "hunter2\nhunter2", "the secret alone"),
        (HOOK | {"url": None, "url_file": "file"}, "hunter2", "url_file .*: not a URL"),
        (HOOK | {"ca_file": "file"}, None, "cannot use the ca_file .*: No such file"),
        (HOOK | {"ca_file": "file"}, "hunter2", "no PEM certificate"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_unusable_secret_stops_the_build_and_is_not_shown(tmp_path, entry, content, expected):
    if content is not None:
        (tmp_path / "file").write_text(content)
    with pytest.raises(UserError, match=expected) as caught:
        read(entry, tmp_path).build()
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")


def test_reading_settings_loads_no_http_client():
    script = "import sys, healthguard.adapters.notifiers.pagerduty, healthguard.adapters.notifiers.webhook;"
    script += "print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
