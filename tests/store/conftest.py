import itertools

import pytest

from healthguard.adapters.store.address import Address
from healthguard.adapters.store.lease import Lease
from healthguard.adapters.store.store import Store

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_database(postgres_server):
    """It sorts text as a dictionary does, and not by bytes as SQLite does."""
    return postgres_server.database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")


@pytest.fixture
def new_url(postgres, shared_database):
    """Makes an empty schema, which is quicker than a database, and returns its URL."""

    def make():
        schema = f"state{next(_numbers)}"
        postgres.sql(f"CREATE SCHEMA {schema}", shared_database)
        return f"{shared_database}?options=-csearch_path%3D{schema}"

    return make


@pytest.fixture
def new_lease():
    made = []

    def make(url, seconds=300, cluster="train", **files):
        made.append(Lease(Address(url, **files), cluster, seconds))
        return made[-1]

    yield make
    for lease in made:
        lease.close()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def new_state(request, tmp_path):
    """Makes what `Store.open` takes, with nothing stored in it."""
    if request.param == "sqlite":
        return lambda: tmp_path / f"state{next(_numbers)}"
    new_url, new_lease = map(request.getfixturevalue, ("new_url", "new_lease"))

    def make():
        lease = new_lease(new_url())
        term = lease.take()
        lease.close()
        return term

    return make


@pytest.fixture
def state(new_state):
    return new_state()


@pytest.fixture
async def store(state):
    opened = await Store.open(state)
    yield opened
    await opened.close()
