"""A site whose schedulers show machine ids, and whose database can be backed up and restored."""

import copy
from dataclasses import dataclass

from msgspec.structs import replace

from healthguard.model.findings import State
from tests.core.cluster import Cluster, Machine
from tests.core.world import names
from tests.remediation.rig import Site


@dataclass
class KnownMachine(Machine):
    machine_id: str | None = None
    hardware_id: str | None = None
    is_slurm: bool = False
    has_condition: bool = False
    healthy_since: float | None = None
    booted_at: float | None = None
    """If it is set, the view has no boot id, as in Slurm."""

    def view(self):
        view = replace(super().view(), machine_id=self.machine_id, hardware_id=self.hardware_id)
        if self.booted_at:
            view = replace(view, boot_id=None, booted_at=self.booted_at)
        if self.is_slurm:
            return replace(view, uid=None, drift="")
        self.has_condition |= self.state is not State.HEALTHY
        view = replace(view, called_healthy_since=self.healthy_since)
        return replace(view, called_healthy=self.state is not State.UNHEALTHY if self.has_condition else None)


class Cloud(Cluster):
    def __init__(self, name="k8s", nodes=None, ids=True, times=False):
        super().__init__(name, [], drains=name == "slurm")
        for node in nodes or names(6):
            self.create(node, booted_at=1.0 if times else None, **(ids_of(node) if ids else {}))

    def create(self, name, **fields):
        self.nodes[name] = KnownMachine(name, is_slurm=self.drains)
        self.edit(name, **fields)

    def create_from(self, saved, **changes):
        """As `kubectl create` does with a saved copy of a Node."""
        fields = {name: value for name, value in vars(saved).items() if name != "uid"} | changes
        self.create(fields.pop("name"), **fields)


def ids_of(machine):
    return {"machine_id": f"cloud:///i-{machine[::-1]}", "hardware_id": f"uuid-{machine}"}


def site_of(*clusters, **options):
    return Site(*(clusters or [Cloud()]), **options)


def back_up(world):
    return copy.deepcopy(world.store)


def restore(world, backup, listed=True):
    """Returns the most nodes that are out after any write from now on, as a function."""
    world.crash()
    world.now += 30
    world.store, most = copy.deepcopy(backup), [len(world.out)]
    world.after_write = lambda: most.append(len(world.out))
    world.start(listed)
    return lambda: max(most)
