"""Asks PostgreSQL whether a controller leads, and writes nothing. It blocks."""

import secrets

from healthguard.adapters.store.address import Address
from healthguard.adapters.store.errors import StoreError
from healthguard.adapters.store.migrations import LEASE_TABLE
from healthguard.adapters.store.session import Session

_SECONDS = 3.0


def leader(address: Address) -> str | None:
    """Its host. None too if the database cannot be read."""
    session = Session(address, f"healthguard look {secrets.token_hex(8)}")
    try:
        with session.transaction(_SECONDS) as connection:
            query = f"SELECT host FROM {LEASE_TABLE} WHERE expires > clock_timestamp()"
            host: str | None = connection.exec_driver_sql(query).scalar()
            return host
    except StoreError:
        return None
    finally:
        session.close()
