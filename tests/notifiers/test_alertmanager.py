"""What is posted and when, on a virtual clock. tests/end_to_end has a real Alertmanager."""

from datetime import datetime

import pytest
from pydantic import ValidationError

from healthguard.adapters.notifiers.alertmanager import Alertmanager, AlertmanagerSettings
from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.model.findings import Severity
from tests.controller.rig import Clock, until
from tests.standins.recorder import Recorder
from tests.store.samples import NOW, finding, message


class Pair:
    def __init__(self, one, two):
        self.one, self.two, self.clock = one, two, Clock()
        settings = AlertmanagerSettings(type="alertmanager", url=[one.url, f"{two.url}prefix/api/v2/alerts"])
        self.notifier = Alertmanager(settings, NotifierClient(60), self.clock)

    def states(self, alerts):
        return {
            (one["labels"]["incident"], one["labels"]["severity"]): seconds(one["endsAt"]) > self.clock.now
            for one in alerts
        }

    async def repeated(self):
        """Whether each alert of a repeat is firing."""
        before = len(self.one.received)
        self.notifier.refresh()
        await until(lambda: len(self.one.received) > before)
        return self.states(self.one.received[-1])


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
async def pair():
    with Recorder() as one, Recorder() as two:
        pair = Pair(one, two)
        yield pair
        await pair.notifier.close()


async def test_labels_and_start_stay_while_the_incident_changes(pair):
    pair.two.fail()
    await pair.notifier.send(message(link="https://guard.example/"))
    await pair.notifier.send(message(nodes=["a", "b"], findings=[finding(rule="other")], time=NOW + 60))
    [first], [second] = pair.one.received
    assert first["labels"] == second["labels"]
    assert seconds(first["startsAt"]) == seconds(second["startsAt"]) == NOW
    assert (first["annotations"]["rule"], second["annotations"]["rule"]) == ("fatal-xid", "other")
    assert first["generatorURL"] == "https://guard.example/"
    await until(lambda: pair.two.requests)
    assert (pair.one.requests[0].path, pair.two.requests[0].path) == ("/api/v2/alerts", "/prefix/api/v2/alerts")


async def test_a_resolve_is_repeated_until_the_alert_would_have_expired(pair):
    pair.two.fail()
    for one in (message("open"), message("over"), message("over", "resolved"), message("drill", test=True)):
        await pair.notifier.send(one)
    pair.clock.now += 899
    assert (await pair.repeated()).items() >= {("open", "page"): True, ("over", "page"): False}.items()
    pair.clock.now += 2
    assert await pair.repeated() == {("open", "page"): True}


async def test_only_the_present_severity_fires(pair):
    pair.two.fail()
    for severity in (Severity.PAGE, Severity.TICKET, Severity.PAGE):
        await pair.notifier.send(message(severity=severity))
        assert [alert for alert, firing in (await pair.repeated()).items() if firing] == [("a", severity)]
    assert len(await pair.repeated()) == 2


async def test_a_replica_that_hung_never_hears_of_an_alert_that_is_over(pair):
    pair.two.hang()
    await pair.notifier.send(message())
    await until(lambda: pair.two.requests)
    await pair.repeated()
    await pair.notifier.send(message(status="resolved"))
    pair.two.recover()
    await until(lambda: pair.two.received)
    assert [pair.states(alerts) for alerts in pair.two.received] == [{("a", "page"): False}]


async def test_it_fails_only_when_every_replica_does(pair):
    pair.one.throttle(9, times=1)
    pair.two.fail(400)
    with pytest.raises(Retry, match=r"replica 1: HTTP 429.*replica 2: HTTP 400") as caught:
        await pair.notifier.send(message())
    assert caught.value.after == 9
    pair.one.lose_reply()
    with pytest.raises(Retry, match="connection was lost"):
        await pair.notifier.send(message())
    await pair.notifier.send(message())
    assert pair.one.received[0] == pair.one.received[1]
    pair.one.fail(400)
    with pytest.raises(Refused):
        await pair.notifier.send(message())
    pair.one.recover()
    pair.two.recover()
    await pair.repeated()
    await until(lambda: pair.notifier.error is None)


async def test_many_alerts_go_in_batches(pair):
    for number in range(150):
        pair.notifier.remember(message(f"key{number}"))
    pair.notifier.refresh()
    await until(lambda: sum(map(len, pair.one.received)) == 150)
    assert len(pair.one.received) == 3


async def test_a_drill_is_marked_and_mentions_are_harmless(pair):
    pair.two.fail()
    await pair.notifier.send(message(summary="<!channel> @all", findings=[finding(summary="@here")], test=True))
    [[alert]] = pair.one.received
    assert alert["labels"]["test"] == "true"
    assert alert["annotations"]["summary"].replace("\u200b", "") == "[TEST] <!channel> @all"
    assert not any(word in text for word in ("<!", "@all", "@here") for text in alert["annotations"].values())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"url": []}, "the list is empty"),
        ({"url": ["am:9093"]}, "not a URL"),
        ({"labels": {"a.b/c": "x"}}, "no label name"),
        ({"labels": {"severity": "x"}}, "set by healthguard"),
        ({"expire_after": "0s"}, "at least 1s"),
        ({"url": "http://me:pw@127.0.0.1:1", "token_file": "token"}, "only one of"),
    ],
)
def test_mistakes_are_named(changes, expected):
    with pytest.raises(ValidationError, match=expected):
        AlertmanagerSettings(**{"type": "alertmanager", "url": "http://127.0.0.1:1"} | changes)
