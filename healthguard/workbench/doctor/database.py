"""Whether a controller could keep its state in the PostgreSQL database. It only reads."""

from collections.abc import Iterator

from healthguard.model.checkup import Level, Trouble
from healthguard.store.address import Address
from healthguard.store.errors import StoreError


def check_database(address: Address, cluster: str) -> Iterator[Trouble]:
    from healthguard.store.lease import Lease

    lease = Lease(address, cluster, seconds=15)
    try:
        lease.examine()
    except StoreError as error:
        yield Trouble(Level.ERROR, "state", str(error), "check `state`, its password and the server: see docs/state.md")
    finally:
        lease.close()
