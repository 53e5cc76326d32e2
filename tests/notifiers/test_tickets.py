"""What holds for every ticket system."""

import asyncio
import json
import random
import re

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.store.store import StoreError
from healthguard.controller.dispatcher import Dispatcher
from healthguard.model.report import Job
from tests.notifiers.desks import SERVICES, lose, open_desk
from tests.standins.service import Answer
from tests.standins.tracker import SECRET
from tests.store.samples import finding

LAG = 400
MARKUP = "<script> <!channel> @all #123 {code} {noformat} {NoFormat:x} [~root] [code]<b>[/code] @[1:x] ` `` ``` @all `"


@pytest.fixture(params=SERVICES)
async def desk(request, tmp_path):
    async with open_desk(request.param, tmp_path) as made:
        yield made


async def insist(desk, message):
    for _ in range(10):
        try:
            return await desk.notifier.send(message)
        except Retry:
            desk.clock.now += 60
    raise AssertionError("it was never delivered")


def states(desk):
    return [(ticket.open, len(ticket.comments)) for ticket in desk.service.tickets]


@pytest.mark.parametrize("on_resolve", ["comment", "close"])
async def test_an_incident_is_one_ticket_whose_news_are_comments(desk, on_resolve):
    desk.restart(on_resolve=on_resolve)
    await desk.tell(link="http://healthguard.example/#/nodes/gpu017")
    await desk.tell("now on two nodes")
    await desk.tell(status="resolved")

    (ticket,) = desk.service.tickets
    assert (ticket.title, ticket.open) == ("gpu017: Xid 79", on_resolve == "comment")
    for fact in ("serial 165", "temperature > 90", "vision", "cordoned", "Reboot the node", "/#/nodes/gpu017"):
        assert fact in str(ticket.body)
    update, end = map(str, ticket.comments)
    assert "now on two nodes" in update and "Resolved" in end


@pytest.mark.parametrize("forgets", [False, True])
async def test_a_resent_message_changes_nothing(desk, forgets):
    messages = [desk.news(), desk.news("more"), desk.news(status="resolved")]
    for message in messages:
        await desk.notifier.send(message)
    desk.clock.now += LAG
    await desk.lose_database() if forgets else desk.restart()
    for message in messages:
        await desk.notifier.send(message)
    assert states(desk) == [(True, 2)]


@pytest.mark.parametrize("write", range(4), ids=["create", "update", "last comment", "close"])
@pytest.mark.parametrize("fault", [lose, lambda work: work() and Answer(504)], ids=["lost", "gateway"])
async def test_a_write_whose_reply_is_lost_is_not_repeated_even_after_a_crash(desk, write, fault):
    desk.restart(on_resolve="close")
    desk.service.on_write(fault, skip=write)
    failures = 0
    for message in [desk.news(), desk.news("more"), desk.news(status="resolved")]:
        try:
            await desk.notifier.send(message)
        except Retry:
            failures += 1
            desk.restart()
            await insist(desk, message)
    assert (failures, states(desk)) == (1, [(False, 2)])


async def test_a_create_that_never_arrived_is_made_once_the_search_would_have_shown_it(desk):
    desk.service.on_write(lambda work: None)
    message = desk.news()
    for expected in ("connection was lost", "may have been made already"):
        with pytest.raises(Retry, match=expected):
            await desk.notifier.send(message)
    desk.clock.now += LAG
    await desk.notifier.send(message)
    assert states(desk) == [(True, 0)]


async def test_a_create_that_is_carried_out_after_we_gave_up_is_found(desk):
    late = []
    desk.service.on_write(late.append)
    message = desk.news()
    for _ in range(2):
        with pytest.raises(Retry):
            await desk.notifier.send(message)
    late[0]()
    await insist(desk, message)
    assert states(desk) == [(True, 0)]


async def test_a_database_that_is_lost_just_after_a_create_doubles_nothing(desk):
    first = desk.news()
    await desk.notifier.send(first)
    await desk.lose_database()
    await insist(desk, desk.news("rebuilt from the marks", findings=first.findings))
    assert states(desk) == [(True, 1)]


@pytest.mark.parametrize("by", ["us", "a person", "deletion"])
async def test_firing_after_the_ticket_has_gone_opens_one_that_names_it(desk, by):
    desk.restart(on_resolve="close")
    await desk.tell()
    desk.clock.now += LAG
    old = desk.service.tickets[0]
    if by == "us":
        await desk.tell(status="resolved")
    else:
        old.closed, old.deleted = desk.clock(), by == "deletion"
    await desk.tell("again")
    await desk.tell("and more")
    assert states(desk)[1:] == [(True, 1)]
    assert re.search(r"earlier ticket:.*(OPS-1|#1|INC0000001)", str(desk.service.tickets[1].body))


async def test_a_ticket_that_is_still_open_or_was_reopened_takes_the_relapse(desk):
    desk.restart(on_resolve="close")
    await desk.tell()
    await desk.tell(status="resolved")
    desk.service.tickets[0].closed = None
    await desk.tell("again")
    assert states(desk) == [(True, 2)]


async def test_a_resolve_with_no_open_ticket_writes_nothing(desk):
    await desk.tell(status="resolved")
    await desk.tell(key="b")
    desk.service.tickets[0].closed = desk.clock()
    await desk.tell(key="b", status="resolved")
    assert states(desk) == [(False, 0)]


async def test_a_drill_is_marked_and_closed_and_leaves_the_real_ticket_alone(desk):
    await desk.tell()
    await desk.tell(test=True)
    await desk.tell(test=True, status="resolved")
    assert states(desk) == [(True, 0), (False, 1)]
    drill = desk.service.tickets[1]
    assert drill.title.startswith("[TEST]") and "this is a drill" in str(drill.body)


async def test_text_from_a_node_stays_text_and_reaches_no_query(desk):
    usual = finding(opened=desk.clock() + 1)
    odd = replace(usual, summary=MARKUP, evidence=replace(usual.evidence, jobs=[Job(id=f"x\n\n{MARKUP}")]))
    key = 'zebra" OR labels != "x^NQstate=1'
    for _ in range(2):
        await desk.tell(MARKUP, key=key, findings=[odd], link="http://healthguard.example/a]> [code] @all")

    (ticket,) = desk.service.tickets
    for text in (ticket.body, *ticket.comments):
        assert not re.search(r"<script|<!channel|@all|#123|\{code|\[~|\[code|@\[|`", desk.service.live(text))
        assert MARKUP in str(text).replace("\u200b", "")
    searches = [one for one in desk.service.requests if not desk.service.writes(one)]
    assert searches and not any("zebra" in one.path + one.body.decode() for one in searches)


@pytest.mark.parametrize("letter", ["x", "😀", '"', "{code}`"])
async def test_a_huge_incident_fits_and_says_what_is_left_out(desk, letter):
    long = letter * 5000
    findings = [finding(opened=desk.clock() + 1, summary=long, runbook=long, clears=long, rule=long)] * 50
    for _ in range(2):
        await desk.tell(long, findings=findings, nodes=[f"n{number}x" for number in range(500)])
    (ticket,) = desk.service.tickets
    for text in (ticket.body, *ticket.comments):
        assert re.search(r"4\d more findings not shown.*message [0-9a-f]{24}", str(text))


async def test_a_wrong_secret_makes_no_ticket_and_is_never_shown(desk):
    await desk.tell()
    desk.service.secret = "rotated"
    message = desk.news("more")
    with capture_logs() as logs:
        with pytest.raises(Retry, match="HTTP 401") as denied:
            await desk.notifier.send(message)
        desk.service.fault = lambda one, work: desk.service.error(500, f"{one.headers['Authorization']} {SECRET}")
        with pytest.raises(Retry, match=r"HTTP 500.*: \w+ \*\*\* \*\*\*$"):
            await desk.notifier.send(message)
    assert SECRET not in f"{denied.value} {logs}"
    desk.service.fault = lambda one, work: work()
    (desk.folder / "secret").write_text("rotated")
    await desk.notifier.send(message)
    assert states(desk) == [(True, 1)]


async def test_a_pause_is_obeyed_in_full_and_leaves_no_doubt(desk):
    desk.service.on_write(lambda work: desk.service.error(429, "slow down", {"Retry-After": "900"}))
    message = desk.news()
    with pytest.raises(Retry) as throttled:
        await desk.notifier.send(message)
    asked = len(desk.service.requests)
    desk.clock.now += 899
    with pytest.raises(Retry, match="429"):
        await desk.notifier.send(message)
    assert (throttled.value.after, len(desk.service.requests)) == (900, asked)
    desk.clock.now += 1
    await desk.notifier.send(message)
    assert states(desk) == [(True, 0)]


@pytest.mark.parametrize("answer", [Answer(200, b"<html>Sign in</html>"), Answer(400)])
async def test_a_search_that_fails_is_not_taken_for_an_empty_one(desk, answer):
    desk.service.fault = lambda request, work: answer
    with pytest.raises(Retry):
        await desk.tell()
    assert not any(map(desk.service.writes, desk.service.requests))


async def test_a_final_refusal_shows_in_status_and_required_fields_mend_it(desk):
    desk.service.required = {"assignees"}
    desk.start()
    await desk.post(desk.news())
    await desk.drained()
    (status,) = desk.dispatcher.status()
    assert status.refused == 1 and "assignees" in status.last_error
    await desk.stop()
    extra = {"assignees": ["ops"]}
    desk.restart(**extra if desk.service.settings()["type"] == "github" else {"fields": extra})
    await desk.tell("more")
    assert [ticket.fields["assignees"] for ticket in desk.service.tickets] == [["ops"]]


async def test_an_outage_delays_no_other_channel_and_is_made_up_in_order(desk, tmp_path_factory):
    async with open_desk("servicenow", tmp_path_factory.mktemp("other")) as other:
        desk.dispatcher = Dispatcher(desk.store, {"desk": desk.notifier, "other": other.notifier}, desk.clock.sleep)
        desk.service.hang()
        messages = [desk.news(key, key=key) for key in "abc"] + [desk.news(status="resolved")]
        desk.start()
        await desk.post(*messages)
        await desk.post(*messages, channel="other")
        await desk.until(lambda: desk.dispatcher.status()[1].delivered == 4)
        assert desk.service.tickets == []
        desk.service.recover()
        await desk.drained()
    assert [(one.title, len(one.comments)) for one in desk.service.tickets] == [("a", 1), ("b", 0), ("c", 0)]


async def test_nothing_is_created_unrecorded_except_the_news_that_the_store_has_failed(desk, monkeypatch):
    async def full(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(desk.store, "note_ticket", full)
    with pytest.raises(Retry, match="the disk is full"):
        await desk.tell()
    for status in ("firing", "resolved"):
        assert await desk.dispatcher.send_now("desk", desk.news(key="train-store", status=status))
    assert states(desk) == [(True, 1)]


async def test_only_a_resolved_incident_is_pruned_and_its_ticket_is_found_again(desk):
    for key, status in [("a", "firing"), ("b", "firing"), ("b", "resolved")]:
        await desk.tell(key=key, status=status)
    tags = [re.search(r"healthguard-\w+", str(vars(ticket)))[0] for ticket in desk.service.tickets]
    desk.clock.now += LAG
    await desk.store.prune(desk.clock())
    assert [bool(await desk.store.ticket("desk", tag)) for tag in tags] == [True, False]
    await desk.tell(key="b")
    assert states(desk) == [(True, 0), (True, 2)]


async def test_a_channel_that_is_pointed_elsewhere_leaves_strangers_tickets_alone(desk):
    await desk.tell()
    with SERVICES["github"](desk.clock) as elsewhere:
        stranger = elsewhere.file()
        desk.service = elsewhere
        desk.restart()
        await desk.tell("more")
        assert (stranger.comments, len(elsewhere.tickets)) == ([], 2)


@pytest.mark.parametrize("seed", range(2))
async def test_no_ticket_is_lost_or_doubled_under_faults_and_restarts(desk, seed):
    service, chance, crashes = desk.service, random.Random(seed), []
    loop = asyncio.get_running_loop()
    faults = [
        lambda work: service.error(429, "slow down", {"Retry-After": "7"}),
        lambda work: service.error(503, "down"),
        lambda work: work() and service.error(502, "bad gateway"),
        lambda work: None,
        lose,
        lambda work: lose(work) or asyncio.run_coroutine_threadsafe(crash(), loop).result(60),
    ]

    async def crash():
        """The dispatcher dies while it waits for this answer, so no later request of its own is on the way."""
        crashes.append(asyncio.ensure_future(desk.stop()))
        await crashes[-1]

    def fault(request, work):
        return chance.choice(faults)(work) if chance.random() < (0.4 if service.writes(request) else 0.1) else work()

    service.fault = fault
    keys = [f"incident-{number}" for number in range(5)]
    desk.restart(on_resolve="close")
    for step, status in enumerate(["firing", "firing", "resolved"]):
        await desk.post(*(desk.news(f"{key} step {step}", status, key) for key in keys))
        while desk.dispatcher.status()[0].pending:
            desk.start()
            await desk.until(lambda: crashes or not desk.dispatcher.status()[0].pending)
            await desk.stop()
            while crashes:
                await crashes.pop()
            desk.restart()

    assert desk.dispatcher.status()[0].refused == 0
    assert sorted(ticket.title for ticket in service.tickets) == [f"{key} step 0" for key in keys]
    for ticket in service.tickets:
        assert not ticket.open
        assert [re.search(r"step (\d)", json.dumps(text))[1] for text in ticket.comments] == ["1", "2"]


async def test_a_ticket_that_someone_closes_at_the_same_moment_is_no_refusal(desk):
    desk.restart(on_resolve="close")
    await desk.tell()

    def beaten(work):
        desk.service.tickets[0].closed = desk.clock()
        return desk.service.error(400, "not valid now")

    desk.service.on_write(beaten, skip=1)
    await desk.tell(status="resolved")
    await desk.tell(key="b")
    desk.service.on_write(lambda work: desk.service.error(400, "not valid now"), skip=1)
    with pytest.raises(Refused, match=r"could not be closed: HTTP 400.*not valid now"):
        await desk.tell(key="b", status="resolved")
