import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import create_engine, inspect
from sqlalchemy.dialects import postgresql
from sqlalchemy.schema import CreateTable

from healthguard.adapters.store.sqlite import FILE_NAME
from healthguard.adapters.store.store import Backlog, Store
from healthguard.adapters.store.tables import metadata, outbox
from healthguard.model.errors import UserError
from healthguard.model.records import Changes, RecordKind
from tests.store.samples import finding, message, queued, sending


def run_sql(folder, script):
    with closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        connection.executescript(script)


def shape(engine):
    seen = inspect(engine)
    return {
        table: (repr(seen.get_columns(table)), seen.get_pk_constraint(table), repr(seen.get_indexes(table)))
        for table in set(seen.get_table_names()) - {"alembic_version"}
    }


def assert_has_the_declared_tables(folder):
    migrated, declared = create_engine(f"sqlite:///{folder / FILE_NAME}"), create_engine("sqlite://")
    metadata.create_all(declared)
    with migrated.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    assert shape(migrated) == shape(declared)
    migrated.dispose()
    declared.dispose()


@pytest.fixture
async def used(tmp_path):
    """A folder that a controller has left."""
    store = await Store.open(tmp_path)
    await store.commit(Changes(findings={f"f{n}": finding(f"f{n}") for n in range(100)}))
    await store.close()
    return tmp_path


async def assert_refused_and_untouched(folder, expected):
    before = (folder / FILE_NAME).read_bytes()
    for _ in range(2):
        with pytest.raises(UserError, match=expected) as caught:
            await Store.open(folder)
        assert str(folder) in str(caught.value)
    assert (folder / FILE_NAME).read_bytes() == before


async def test_the_migrations_give_exactly_the_declared_tables(used):
    assert_has_the_declared_tables(used)


def test_the_outbox_numbers_its_rows_on_postgresql_too():
    assert "id BIGSERIAL" in str(CreateTable(outbox).compile(dialect=postgresql.dialect()))


async def test_a_database_in_format_1_opens(tmp_path):
    run_sql(tmp_path, (Path(__file__).parent / "format-1.sql").read_text())
    store = await Store.open(tmp_path)

    snapshot = await store.load()
    assert snapshot.records[RecordKind.PLACEMENT] == {"gpu017": b'{"of":"placement"}'}
    assert [(each.id, each.evidence.gpu.serial) for each in snapshot.findings] == [("f1", "165")]
    assert [each.id for each in await store.history("gpu017", 10)] == ["f0"]
    assert b"OPS-1" in await store.ticket("desk", "healthguard-0a")
    assert store.backlogs == {"pager": Backlog(2, 1, 1, "HTTP 400 Bad Request")}
    await store.commit(sending(message()))
    assert [each.status for each in await queued(store)] == ["firing", "resolved", "firing"]
    await store.close()
    assert_has_the_declared_tables(tmp_path)


async def test_the_folder_is_created_for_its_owner_alone_whatever_its_name(tmp_path):
    folder = tmp_path / "var" / "état 100% ?#"
    await (await Store.open(folder)).close()
    assert (folder / FILE_NAME).is_file()
    assert folder.stat().st_mode & 0o077 == 0


async def test_a_second_controller_is_refused_until_the_first_stops(used):
    first = await Store.open(used)
    with pytest.raises(UserError, match="another controller is using"):
        await Store.open(used)
    await first.commit(sending(message()))
    await first.close()
    second = await Store.open(used)
    assert await queued(second) == [message()]
    await second.close()


async def test_a_later_format_is_refused(used):
    run_sql(used, "UPDATE alembic_version SET version_num = '999'")
    await assert_refused_and_untouched(used, "a later version of healthguard")


async def test_another_programs_database_is_refused(tmp_path):
    run_sql(tmp_path, "CREATE TABLE recipes (name TEXT)")
    await assert_refused_and_untouched(tmp_path, "not a healthguard database")


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"not a database\n" * 100, id="overwritten"),
        pytest.param(lambda data: data[: len(data) // 2], id="cut short"),
        pytest.param(lambda data: data[:-8192] + b"\xff" * 8192, id="bad pages"),
    ],
)
async def test_a_damaged_file_is_refused(used, damage):
    (used / FILE_NAME).write_bytes(damage((used / FILE_NAME).read_bytes()))
    await assert_refused_and_untouched(used, "is damaged")


async def test_an_unreadable_finding_is_named_and_not_skipped(used):
    run_sql(used, "UPDATE findings SET body = X'7b' WHERE id = 'f7'")
    store = await Store.open(used)
    with pytest.raises(UserError, match="the finding f7 cannot be read"):
        await store.load()
    await store.close()


async def test_a_migration_that_fails_leaves_nothing_behind(tmp_path):
    run_sql(tmp_path, "CREATE VIEW outbox AS SELECT 1")
    await assert_refused_and_untouched(tmp_path, "outbox already exists")


@pytest.mark.parametrize(("state", "expected"), [("file", "is not a folder"), ("file/state", "Not a directory")])
async def test_a_file_in_the_folders_place_is_refused(tmp_path, state, expected):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=expected):
        await Store.open(tmp_path / state)


async def test_an_unwritable_folder_is_refused(tmp_path):
    tmp_path.chmod(0o500)
    user = os.geteuid()
    # Permissions do not bind root.
    os.seteuid(user or 65534)
    try:
        with pytest.raises(UserError, match=r"cannot write to the state folder .*: Permission denied"):
            await Store.open(tmp_path)
    finally:
        os.seteuid(user)
