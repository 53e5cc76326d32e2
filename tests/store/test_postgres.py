"""What only a database on a server has: the lease, fencing, lost connections and passwords."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import insert

from healthguard.adapters.store.outbox import DeliveryResult
from healthguard.adapters.store.store import Backlog, Store, StoreError
from healthguard.adapters.store.tables import metadata, records
from healthguard.model.records import Changes, RecordKind
from healthguard.tools.doctor.local import check_database
from tests.clusters.postgres import PASSWORD
from tests.store.samples import message, queued, sending

pytestmark = pytest.mark.servers

A_RECORD = Changes({(RecordKind.NODE, "a"): b"1"})


@pytest.fixture
def url(new_url):
    return new_url()


@pytest.fixture
def lease(url, new_lease):
    return new_lease(url)


@pytest.fixture
def state(lease):
    return lease.take()


@pytest.fixture
def expire(postgres, url):
    """On the database's clock alone: the holder does not know."""
    return lambda: postgres.sql("UPDATE lease SET expires = now() - interval '1s'", url)


async def test_the_migrations_give_the_tables_that_the_code_expects(store):
    differences = await store._transact(lambda one: compare_metadata(MigrationContext.configure(one), metadata))
    assert [(kind, table.name) for kind, table in differences if kind != "remove_index"] == [("remove_table", "lease")]


def test_of_many_that_start_at_once_one_leads(url, new_lease):
    leases = [new_lease(url) for _ in range(6)]
    with ThreadPoolExecutor(len(leases)) as threads:
        terms = list(threads.map(lambda lease: lease.take(), leases))
    assert [term.number for term in terms if term] == [1]


def test_a_released_lease_is_free_at_once(url, lease, state, new_lease):
    standby = new_lease(url)
    assert standby.take() is None and standby.leader
    lease.release(state)
    assert not state.holds()
    assert standby.take().number == 2
    assert not lease.renew(state) and not state.holds()


def test_a_step_of_the_databases_clock_does_not_end_a_live_lease(url, lease, state, new_lease, expire):
    standby = new_lease(url)
    assert standby.take() is None
    expire()
    assert standby.take() is None
    assert lease.renew(state)


async def test_an_expired_term_stores_nothing_and_goes_on_if_nobody_has_led_since(store, lease, state, expire):
    for lapse in (expire, lambda: setattr(state, "deadline", 0)):
        lapse()
        with pytest.raises(StoreError, match="expired"):
            await store.commit(A_RECORD)
        assert lease.renew(state)
        assert (await store.load()).records[RecordKind.NODE] == {}


async def test_a_successor_ends_a_frozen_transaction_and_fences_all_that_follow(store, url, new_lease, expire):
    inside, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        connection.execute(insert(records).values(kind="node", key="a", body=b"late"))
        inside.set()
        thawed.wait(60)

    frozen = asyncio.ensure_future(store._transact(freeze))
    await asyncio.to_thread(inside.wait, 60)
    expire()
    successor = await Store.open(new_lease(url).take())
    await successor.commit(A_RECORD)
    thawed.set()
    with pytest.raises(StoreError):
        await frozen
    for work in (store.commit(sending(message())), store.load(), store.note_ticket("desk", "a", b"1", None)):
        with pytest.raises(StoreError, match="expired"):
            await work
    assert (await successor.load()).records[RecordKind.NODE] == {"a": b"1"} and await queued(successor) == []
    await successor.close()


def lose_next_commit(store, monkeypatch, lands):
    """The connection breaks after the server has committed, or just before."""
    session = store._database._session
    dialect = session._engine.dialect

    def commit(driver):
        monkeypatch.undo()
        if lands:
            driver.commit()
        session._give_up()
        driver.execute("SELECT 1")

    monkeypatch.setattr(dialect, "do_commit", commit)


@pytest.mark.parametrize("lands", [True, False])
async def test_a_commit_whose_outcome_is_unknown_is_stored_once(store, monkeypatch, lands):
    first = [message("a"), message("a", "resolved")]
    changes = sending(*first)
    lose_next_commit(store, monkeypatch, lands)
    with pytest.raises(StoreError):
        await store.commit(changes)
    assert await queued(store) == (first if lands else [])
    changes.absorb(sending(message("b")))
    await store.commit(changes)
    assert await queued(store) == [*first, message("b")]

    results = [DeliveryResult(await store.entry(row_id)) for row_id, _ in (await store.waiting("pager"))[:2]]
    lose_next_commit(store, monkeypatch, lands)
    with pytest.raises(StoreError):
        await store.finish(results)
    await store.finish(results)
    assert store.backlogs == {"pager": Backlog(pending=1, delivered=2)}


async def test_a_server_that_hangs_or_crashes_is_an_error_until_it_is_back(store, postgres, monkeypatch):
    postgres.freeze()
    with monkeypatch.context() as patched, pytest.raises(StoreError, match="did not answer in time"):
        patched.setattr("healthguard.adapters.store.postgres.TRANSACTION_SECONDS", 0.3)
        await store.commit(A_RECORD)
    postgres.thaw()
    await store.commit(A_RECORD)
    postgres.stop(crash=True)
    for _ in range(2):
        with pytest.raises(StoreError, match=r"cannot use the PostgreSQL database 127\.0\.0\.1") as caught:
            await store.commit(sending(message()))
        assert PASSWORD not in str(caught.value) and "INSERT" not in str(caught.value)
    postgres.start()
    await store.commit(sending(message()))
    assert (await store.load()).records[RecordKind.NODE] == {"a": b"1"} and await queued(store) == [message()]


async def test_close_does_not_wait_for_a_hung_server(store, postgres, monkeypatch):
    monkeypatch.setattr("healthguard.adapters.store.postgres.TRANSACTION_SECONDS", 3600)
    monkeypatch.setattr("healthguard.adapters.store.store.CLOSE_TIMEOUT", 0.1)
    postgres.freeze()
    failed, _ = await asyncio.gather(store.commit(A_RECORD), store.close(), return_exceptions=True)
    assert isinstance(failed, StoreError)


async def test_two_clusters_are_refused_one_schema_and_kept_apart_in_two(store, url, new_url, new_lease):
    await store.commit(A_RECORD)
    with pytest.raises(StoreError, match="holds the state of the cluster 'train'; give 'serve' a database"):
        new_lease(url, cluster="serve").take()
    other = await Store.open(new_lease(new_url(), cluster="serve").take())
    assert (await other.load()).records[RecordKind.NODE] == {}
    await other.close()


def test_another_programs_tables_are_left_alone(postgres, url, lease):
    postgres.sql("CREATE TABLE invoices (id int)", url)
    with pytest.raises(StoreError, match="is not a healthguard database"):
        lease.take()
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()", url) == [("invoices",)]


async def test_an_older_version_does_not_take_the_lease_of_a_newer_format(store, postgres, url, new_lease, expire):
    postgres.sql("UPDATE alembic_version SET version_num = '999'", url)
    expire()
    with pytest.raises(StoreError, match="later version"):
        new_lease(url).take()
    assert postgres.sql("SELECT term FROM lease", url) == [(1,)]


def test_the_url_and_password_are_read_from_files_at_each_connection(url, new_lease, tmp_path):
    files = {"url_file": tmp_path / "url", "password_file": tmp_path / "password"}
    files["url_file"].write_text(f"\ufeff{url.replace(f':{PASSWORD}', '')}\r\n\r\n")
    lease = new_lease(None, **files)
    with pytest.raises(StoreError, match="cannot read state_password_file"):
        lease.take()
    files["password_file"].write_text("hunter2\n")
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        lease.take()
    assert "hunter2" not in f"{caught.value} {lease.address} {lease.address!r}"
    files["password_file"].write_text(f"{PASSWORD}\r\n")
    assert new_lease(None, **files).take().number == 1


def test_doctor_names_what_is_wrong_and_changes_nothing(postgres, url, lease, new_lease):
    assert list(check_database(lease.address, "train")) == []
    assert postgres.sql("SELECT to_regclass('lease')", url) == [(None,)]
    (problem,) = check_database(new_lease(f"{url}_missing").address, "train")
    assert "may create no tables" in problem.summary
    lease.take()
    (problem,) = check_database(lease.address, "serve")
    assert "the cluster 'train'" in problem.summary
