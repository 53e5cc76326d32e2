"""Today's controller starts on the database that a release left behind."""

import json

import pytest

from tests.released import observe, states, story
from tests.released.product import read_json

KINDS = {"node", "placement", "incident", "journey", "operation", "drill", "ending", "usage", "access", "timer"}
DATABASES = ["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)]
MAY_BE_REWORDED = ("runbook", "clears")


@pytest.fixture(scope="module", params=DATABASES)
def database(request):
    return request.param


@pytest.fixture(scope="module")
def server(database, request):
    return request.getfixturevalue("postgres_server") if database == "postgresql" else None


@pytest.fixture(scope="module")
def expected(release, database):
    return read_json(release / f"{database}-results.json")


class Restart:
    def __init__(self, product, state):
        self.product, self.state, self.documents = product, state, states.documents(state)
        waiting = states.rows(state, "SELECT channel, body FROM outbox WHERE outcome = 'pending' ORDER BY id")
        self.waiting = [json.loads(body) for channel, body in waiting if channel.startswith("webhook")]
        self.results = observe.restart(product, state)

    def stored(self, kind):
        return {key: document for (its_kind, key), document in self.documents.items() if its_kind == kind}

    def with_news(self, notifier):
        """The keys of the incidents that have changed since the last message to this notifier."""
        return {
            incident["key"]
            for incident in self.stored("incident").values()
            for channel, told in incident.get("told", {}).items()
            if channel.startswith(notifier) and told["revision"] < incident["revision"]
        }


@pytest.fixture(scope="module")
def restart(release, database, server, tmp_path_factory):
    with observe.installed(release, tmp_path_factory.mktemp(database) / "site") as product:
        yield Restart(product, observe.restored(product, database, server))


def without(finding, *keys):
    return {key: value for key, value in finding.items() if key not in keys}


def contains(today, released):
    """Whether `today` has each key and value of `released`. It may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        return all(key in today and contains(today[key], value) for key, value in released.items())
    if isinstance(released, list) and isinstance(today, list):
        return len(today) == len(released) and all(map(contains, today, released))
    return today == released


def test_the_state_has_every_kind_of_record_and_none_is_dropped(restart):
    assert {kind for kind, _ in restart.documents} == KINDS | {"findings", "outbox", "tickets"}
    # Messages that are sent lose their bodies, and the start resolves the drill's tests.
    kept = {key for key in restart.documents if key[0] not in ("outbox", "drill")}
    assert kept - states.documents(restart.state).keys() == set()


def test_it_shows_and_sends_what_the_release_does(restart, expected):
    released = without(expected, "times moved", "times kept")
    assert {key: restart.results.get(key) for key in released} == released


def test_open_findings_are_shown_as_they_were_stored(restart):
    shown = {one["id"]: one for node in restart.product.nodes().values() for one in node["findings"]}
    stored = [one for one in restart.stored("findings").values() if one["cleared"] is None and one["node"]]
    assert stored
    for finding in stored:
        assert contains(shown[finding["id"]], without(finding, *MAY_BE_REWORDED)), (shown[finding["id"]], finding)


def test_cleared_findings_are_still_history(restart):
    cleared = [one for one in restart.stored("findings").values() if one["cleared"] and one["node"] == "k1"]
    evidence = restart.product.request("GET", "/v1/nodes/k1/evidence")[1].decode()
    assert cleared and all(one["id"] in evidence for one in cleared)


def test_the_audit_log_is_whole(restart):
    audit = restart.product.ask("/v1/audit?refused=true")
    entries = [one for key, one in restart.stored("operation").items() if key != "pause"]
    assert contains(audit["entries"], sorted(entries, key=lambda one: -one["id"]))
    refused = [row for key, rows in restart.stored("access").items() if key != "revoked" for row in rows]
    assert contains(audit["refused"][-len(refused) :], sorted(refused, key=lambda row: -row["time"]))


def test_usage_keeps_its_hours(restart):
    (vision,) = [one for one in restart.product.ask("/v1/usage")["teams"] if one["team"] == "vision"]
    assert vision["allocated_gpu_hours"] == pytest.approx(4 * 2 * story.JUMP / 3600, rel=0.2)


def test_an_open_incident_is_not_paged_again(restart):
    """Only an incident with news that the pager has not heard may be sent again, and under its old key."""
    told = [one for one in restart.stored("incident").values() if "pagerduty" in str(one.get("told"))]
    assert {one["key"] for one in told} - restart.with_news("pagerduty")
    assert {page["dedup_key"] for page in restart.product.notifiers.pager.pages} <= restart.with_news("pagerduty")


def test_waiting_messages_are_sent_as_they_were_stored(restart):
    """If the incident has news, a later message may take the place of the one that waited."""
    received = restart.product.notifiers.desk.received
    latest = {message["key"]: message for message in restart.waiting}
    assert latest
    for key, message in latest.items():
        expected = {"key": key} if key in restart.with_news("webhook") else message
        assert any(contains(one, expected) for one in received), message


def test_news_goes_to_the_old_ticket_and_opens_no_new_one(restart, release, database):
    tickets = restart.product.notifiers.jira.tickets
    assert len(tickets) == len(read_json(release / f"{database}-tickets.json"))
    assert any(ticket.comments for ticket in tickets)


@pytest.mark.parametrize(
    ("token", "statuses"),
    [("node", [403, 403, 200]), ("viewer", [200, 403, 403]), ("operator", [200, 400, 403]), ("revoked", [401] * 3)],
)
def test_old_tokens_keep_their_rights(restart, token, statuses):
    """The hold names no node, so an operator gets 400 and nothing changes."""
    requests = [("GET", "/v1/nodes", None), ("POST", "/v1/hold", {}), ("POST", "/v1/reports", {"node": "barrier"})]
    assert [restart.product.request(*request, token)[0] for request in requests] == statuses


def test_a_clock_set_back_by_a_day_moves_the_same_times(product, database, server, expected):
    today = observe.clock_set_back(product, observe.restored(product, database, server))
    assert set(expected["times moved"]) - set(today["times moved"]) == set()
    assert set(expected["times kept"]) - set(today["times kept"]) == set()
