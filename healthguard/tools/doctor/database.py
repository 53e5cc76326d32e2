"""Whether a controller could keep its state in the PostgreSQL database. It only reads."""

from collections.abc import Iterator

from healthguard.adapters.store.address import Address
from healthguard.adapters.store.errors import StoreError
from healthguard.model.checkup import DoctorProblem, Level


def check_database(address: Address, cluster: str) -> Iterator[DoctorProblem]:
    from healthguard.adapters.store.lease import Lease

    lease = Lease(address, cluster, seconds=15)
    try:
        lease.examine()
    except StoreError as error:
        yield DoctorProblem(
            Level.ERROR, "state", str(error), "check `state`, its password and the server: see docs/state.md"
        )
    finally:
        lease.close()
