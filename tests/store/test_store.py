import asyncio
import json
import random
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from healthguard.adapters.store.outbox import DeliveryResult
from healthguard.adapters.store.sqlite import FILE_NAME
from healthguard.adapters.store.store import PRUNE_BATCH, Backlog, Store, StoreError
from healthguard.model.records import Changes, RecordKind
from healthguard.model.signals import Scope
from tests.store.samples import NOW, finding, message, queued, sending

LONG = random.Random(1).randbytes(4000).hex()
"""More than an entry of a PostgreSQL index holds, even compressed."""
sqlite_only = pytest.mark.parametrize("new_state", ["sqlite"], indirect=True)


def with_findings(*findings):
    return Changes(findings={each.id: each for each in findings})


def of_everything():
    return Changes({(RecordKind.NODE, "gpu017"): b"{}"}, {"f1": finding()}, sending(message()).deliveries)


async def contents(store):
    snapshot = await store.load()
    return snapshot.records[RecordKind.NODE], snapshot.findings, await queued(store)


NOTHING = ({}, [], [])
EVERYTHING = ({"gpu017": b"{}"}, [finding()], [message()])


def pragma(store, text):
    return store._transact(lambda connection: connection.exec_driver_sql(f"PRAGMA {text}").scalar())


async def test_a_new_store_has_every_kind_and_nothing_in_them(store):
    snapshot = await store.load()
    assert snapshot.records == {kind: {} for kind in RecordKind}
    assert snapshot.findings == []


@sqlite_only
async def test_commits_are_synced_to_a_write_ahead_log(store):
    assert await pragma(store, "journal_mode") == "wal"
    assert await pragma(store, "synchronous") == 2


async def test_records_are_overwritten_and_deleted_by_kind_and_key(store):
    await store.commit(
        Changes({(RecordKind.NODE, "a"): b"1", (RecordKind.NODE, "b"): b"2", (RecordKind.INCIDENT, "b"): b"3"})
    )
    await store.commit(
        Changes({(RecordKind.NODE, "a"): b"4", (RecordKind.NODE, "b"): None, (RecordKind.NODE, "never"): None})
    )
    records = (await store.load()).records
    assert (records[RecordKind.NODE], records[RecordKind.INCIDENT]) == ({"a": b"4"}, {"b": b"3"})


@pytest.mark.parametrize("key", ["a\0b", "\udc80", "\uffff0000", "\uffff\0", "'; --%s:x\\", "é🔥", LONG], ids=range(7))
async def test_any_text_can_be_a_key_and_stays_apart_from_others(store, key):
    kept = {key: b"1", f"{key}x": b"2", "a": b"3", "\0": b"4"}
    await store.commit(Changes({(RecordKind.NODE, name): body for name, body in kept.items()}))
    await store.note_ticket("desk", key, b"5", None)
    assert (await store.load()).records[RecordKind.NODE] == kept
    assert await store.ticket("desk", key) == b"5"
    await store.commit(Changes({(RecordKind.NODE, key): None}))
    assert (await store.load()).records[RecordKind.NODE].keys() == kept.keys() - {key}


async def test_findings_messages_and_refusals_may_hold_a_nul(store):
    cleared = finding("f\0", node="n\0", cleared=NOW)
    await store.commit(Changes({}, {cleared.id: cleared}, sending(message("k\0"), message("k\0")).deliveries))
    assert await store.history("n\0", 5) == [cleared]
    ((row_id, key),) = await store.waiting("pager")
    await store.finish([DeliveryResult(await store.entry(row_id), "no\0\udc80")])
    assert key == "k\0" and store.backlogs["pager"].refused == 1


async def test_findings_are_read_once_each_however_the_database_sorts_text(store, monkeypatch):
    monkeypatch.setattr("healthguard.adapters.store.store.READ_BATCH", 2)
    ids = ["B", "a", "_c", "a-b", "ab", "A", "é", "10", "9"]
    await store.commit(with_findings(*(finding(id, cleared=NOW + 1) for id in ids), finding("old", cleared=1.0)))
    bodies, oldest = await store.findings_since(NOW)
    assert sorted(json.loads(body)["id"] for body in bodies) == sorted(ids) and oldest == 1.0


async def test_commits_land_in_the_order_they_were_asked_for(store):
    await asyncio.gather(*(store.commit(Changes({(RecordKind.NODE, "a"): b"%d" % turn})) for turn in range(50)))
    assert (await store.load()).records[RecordKind.NODE] == {"a": b"49"}


async def test_a_finding_moves_to_the_history_when_it_clears(store):
    await store.commit(with_findings(finding("late", opened=NOW + 1), finding("old")))
    assert [each.id for each in (await store.load()).findings] == ["old", "late"]
    assert await store.history(None, 10) == []

    await store.commit(with_findings(finding("old", cleared=NOW + 5)))
    assert [each.id for each in (await store.load()).findings] == ["late"]
    assert await store.history(None, 10) == [finding("old", cleared=NOW + 5)]


@pytest.mark.parametrize(
    ("node", "limit", "ids"),
    [
        (None, 9, "dcba"),
        (None, 2, "dc"),
        ("n1", 9, "ca"),
        ("n2", 9, "dcb"),
        ("n1", 1, "c"),
        ("n9", 9, ""),
        ("n1", 0, ""),
    ],
)
async def test_history_is_newest_first_and_includes_a_nodes_jobs(store, node, limit, ids):
    await store.commit(
        with_findings(
            finding("a", node="n1", cleared=1.0),
            finding("d", node=None, scope=Scope.JOB, nodes=["n2"], cleared=4.0),
            finding("b", node="n2", cleared=2.0),
            finding("c", node=None, scope=Scope.JOB, nodes=["n1", "n2"], cleared=3.0),
        )
    )
    assert "".join(each.id for each in await store.history(node, limit)) == ids


async def test_prune_forgets_only_what_is_both_old_and_finished(store):
    many = range(PRUNE_BATCH + 7)
    await store.commit(with_findings(*(finding(f"old{n}", cleared=NOW) for n in many)))
    await store.commit(with_findings(finding("open"), finding("recent", cleared=NOW + 9)))
    await store.commit(sending(*(message(f"old{n}") for n in many), message("recent", time=NOW + 9)))
    await store.finish([DeliveryResult(await store.entry(row_id)) for row_id, _ in await store.waiting("pager")])
    await store.commit(sending(message("waiting")))

    await store.prune(NOW + 1)

    assert [each.id for each in await store.history(None, 10)] == ["recent"]
    assert [each.id for each in (await store.load()).findings] == ["open"]
    assert await queued(store) == [message("waiting")]
    assert store.backlogs == {"pager": Backlog(pending=1, delivered=1)}


async def test_a_commit_survives_kill_9_and_the_lock_does_not(tmp_path, request):
    script = (
        "import asyncio, os, pathlib, sys\n"
        "from tests.store.test_store import Store, of_everything\n"
        "async def main():\n"
        "    store = await Store.open(pathlib.Path(sys.argv[1]))\n"
        "    await store.commit(of_everything())\n"
        "    os.kill(os.getpid(), 9)\n"
        "asyncio.run(main())\n"
    )
    child = await asyncio.to_thread(
        subprocess.run, [sys.executable, "-c", script, tmp_path], cwd=request.config.rootpath
    )
    assert child.returncode == -signal.SIGKILL
    store = await Store.open(tmp_path)
    assert await contents(store) == EVERYTHING
    await store.close()


@sqlite_only
async def test_a_full_disk_stores_no_part_of_a_commit_and_passes(store):
    changes = of_everything()
    changes.absorb(sending(message(summary="x" * 100_000), channel="desk"))
    await pragma(store, "max_page_count = 1")
    with pytest.raises(StoreError, match="the disk is full") as caught:
        await store.commit(changes)
    assert "INSERT" not in str(caught.value)
    assert await contents(store) == NOTHING
    assert store.backlogs == {}

    await pragma(store, "max_page_count = 100000")
    await store.commit(changes)
    assert await contents(store) == EVERYTHING


@sqlite_only
async def test_a_write_that_fails_in_the_commit_itself_passes(store):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(StoreError, match="disk"):
            await store.commit(of_everything())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert await contents(store) == NOTHING

    await store.commit(of_everything())
    assert await contents(store) == EVERYTHING


@sqlite_only
async def test_another_programs_lock_fails_a_commit_until_it_is_lifted(store, state):
    await pragma(store, "busy_timeout = 0")
    with closing(sqlite3.connect(state / FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="another program has locked it"):
            await store.commit(of_everything())
    await store.commit(of_everything())
    assert await contents(store) == EVERYTHING


async def test_close_finishes_the_work_asked_for_and_refuses_more(store, state):
    await asyncio.gather(store.commit(of_everything()), store.close())
    with pytest.raises(StoreError, match="closed"):
        await store.load()
    again = await Store.open(state)
    assert await contents(again) == EVERYTHING
    await again.close()
