"""What is particular to Jira, GitHub and ServiceNow, and their settings."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from structlog.testing import capture_logs

from healthguard.adapters.notifiers.base import NotifierSettings, Refused, Retry
from healthguard.adapters.notifiers.github import GitHubSettings, _markdown
from healthguard.adapters.notifiers.jira import JiraSettings
from healthguard.adapters.notifiers.servicenow import ServiceNowSettings
from healthguard.adapters.notifiers.ticket_text import fit, ticket_text
from healthguard.model.errors import InputError, UserError
from tests.notifiers.desks import open_desk, read_settings
from tests.standins.tracker import SECRET
from tests.store.samples import finding, message

jira = pytest.mark.parametrize("desk", ["jira-cloud", "jira-data-center"], indirect=True)
github = pytest.mark.parametrize("desk", ["github"], indirect=True)
servicenow = pytest.mark.parametrize("desk", ["servicenow"], indirect=True)


@pytest.fixture
async def desk(request, tmp_path):
    async with open_desk(request.param, tmp_path) as made:
        made.restart(on_resolve="close")
        yield made


@jira
async def test_jira_pages_past_issues_that_its_search_wrongly_shows_as_open(desk):
    desk.service.page, desk.service.lag = 1, 120
    await desk.tell()
    first = desk.service.tickets[0]
    clones = [desk.service.file(labels=first.fields["labels"]) for _ in range(2)]
    desk.clock.now += 200
    first.closed = clones[0].closed = desk.clock()
    await desk.tell("more")
    assert [len(ticket.comments) for ticket in desk.service.tickets] == [0, 0, 1]


@jira
@pytest.mark.parametrize(("named", "taken"), [(None, "Done"), ("won't DO", "Won't do"), (21, "Won't do")])
async def test_jira_closes_by_the_named_transition_or_a_fitting_one(desk, named, taken):
    desk.service.needs_resolution = True
    desk.restart(close_transition=named, close_fields={"resolution": {"name": "Done"}}, issue_type=10001)
    await desk.tell()
    await desk.tell(status="resolved")
    assert desk.service.tickets[0].fields["transition"] == taken


@jira
@pytest.mark.parametrize(
    ("quirk", "expected", "still_open"),
    [
        ({"transitions": []}, "OPS-1 could not be closed: no transition.*lack permission", True),
        ({"needs_resolution": True}, "resolution: Resolution is required", True),
        ({"comment_limit": 0}, "HTTP 413", False),
    ],
)
async def test_jira_says_why_a_resolve_was_refused(desk, quirk, expected, still_open):
    await desk.tell()
    vars(desk.service).update(quirk)
    with pytest.raises(Refused, match=expected):
        await desk.tell(status="resolved")
    assert desk.service.tickets[0].open == still_open


@github
async def test_github_finds_its_issue_without_labels_behind_pages_of_others(desk):
    desk.service.push_access = False
    with capture_logs() as logs:
        await desk.tell()
    assert any("dropped the labels" in entry["event"] for entry in logs)
    ours = desk.service.tickets[0]
    desk.service.file(body=ours.body, pull_request=True)
    desk.service.file(body=f"As this says: {ours.body}")
    for _ in range(230):
        desk.service.file()
    await desk.lose_database()
    await desk.tell("more")
    assert [one.number for one in desk.service.tickets if one.comments] == [1]


@github
async def test_github_titles_mention_and_link_nothing(desk):
    await desk.tell("@all #123 GH-4 `x`")
    assert desk.service.tickets[0].title == "@\u200ball #\u200b123 GH-\u200b4 'x'"


@github
@pytest.mark.parametrize(
    ("words", "headers", "pauses"),
    [
        ("secondary rate limit", lambda now: {"retry-after": "17"}, [17, 17]),
        (
            "rate limit",
            lambda now: {"x-ratelimit-remaining": "0", "x-ratelimit-reset": f"{now + 1800:.0f}"},
            [1801] * 2,
        ),
        ("secondary rate limit", lambda now: {"x-ratelimit-remaining": "9"}, [60, 120]),
        ("Resource not accessible by personal access token", lambda now: {}, [0, 0]),
    ],
)
async def test_github_tells_throttling_from_other_403s(desk, words, headers, pauses):
    desk.service.fault = lambda request, work: desk.service.error(403, words, headers(desk.clock()))
    for pause in pauses:
        with pytest.raises(Retry, match=words) as failure:
            await desk.tell()
        assert (failure.value.after or 0) == pytest.approx(pause, abs=1)
        desk.clock.now += pause


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("`@#<>\\*[]\n a", max_size=300), st.integers(1500, 3000))
def test_markdown_fits_and_keeps_any_text_in_its_code_span(text, limit):
    note = ticket_text(message(summary=text, findings=[finding(summary=text)] * 9), "mark", first=True)
    body = fit(note, _markdown, limit)
    assert len(body.encode()) <= limit
    assert not re.search("[`@#]", re.sub("<code>.*?</code>", "", MarkdownIt().render(body)))


@servicenow
async def test_servicenow_touches_no_stranger_when_its_query_is_ignored(desk):
    desk.service.searchable = set()
    desk.service.file()
    await desk.tell()
    for number in range(250):
        desk.service.file(hidden=number > 100)
    await desk.lose_database()
    await desk.tell(status="resolved")
    assert [one.number for one in desk.service.tickets if one.comments or not one.open] == [2]


@servicenow
async def test_servicenow_takes_a_token_and_the_sites_close_code(desk, monkeypatch):
    monkeypatch.setenv("DESK_TOKEN", SECRET)
    desk.service.close_codes = {"Solved (Permanently)"}
    desk.restart(user=None, password_file=None, token_env="DESK_TOKEN")
    await desk.tell()
    resolve = desk.news(status="resolved")
    with pytest.raises(Retry, match="Resolution code is mandatory"):
        await desk.notifier.send(resolve)
    desk.restart(close_code="Solved (Permanently)")
    await desk.notifier.send(resolve)
    (ticket,) = desk.service.tickets
    assert (ticket.open, len(ticket.comments), ticket.fields["urgency"]) == (False, 1, "2")


@servicenow
async def test_servicenow_ignoring_a_close_is_a_refusal(desk):
    desk.service.may_resolve = False
    await desk.tell()
    with pytest.raises(Refused, match="INC0000001 could not be closed"):
        await desk.tell(status="resolved")


URL = {"url": "http://desk.example"}
JIRA = URL | {"type": "jira", "project": "OPS", "user": "a@b.example", "token_file": "secret"}
GITHUB = URL | {"type": "github", "repository": "lab/gpus"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (JIRA | {"project": 'OPS" OR 1'}, "project's key"),
        (JIRA | {"user": None}, "needs `user`"),
        (JIRA | {"edition": "data_center"}, "no `user`"),
        (JIRA | {"labels": ["two words"]}, "one word"),
        (JIRA | {"fields": {"labels": []}}, "written by healthguard"),
        (JIRA | {"url": "http://me:hunter2@desk.example"}, "address alone"),
        (JIRA | {"token_env": "TOKEN"}, "exactly one"),
        (GITHUB, "exactly one"),
        (GITHUB | {"token_env": "ghp_hunter2"}, "not the secret itself"),
        (GITHUB | {"token_env": "TOKEN", "repository": "lab/.."}, "owner/name"),
        (URL | {"type": "servicenow", "password_file": "secret"}, "`user` with a password"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, entry, expected):
    with pytest.raises(InputError, match=expected) as error:
        read_settings(tmp_path, entry)
    assert "config.yaml:3" in str(error.value) and "hunter2" not in str(error.value)


def test_a_missing_secret_stops_the_start(tmp_path):
    with pytest.raises(UserError, match="cannot read token_file"):
        read_settings(tmp_path, JIRA).build()


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "tickets.md").read_text()
    keys = {key for kind in (JiraSettings, GitHubSettings, ServiceNowSettings) for key in kind.model_fields}
    assert {key for key in keys - set(NotifierSettings.model_fields) if f"`{key}`" not in manual} == set()
