"""Slurm's nodes in memory, with slurmctld's rules for them. The real adapter reads them and makes the updates."""

from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm import rebooting
from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.adapters.schedulers.slurm.updates import update_for
from healthguard.adapters.schedulers.slurm.views import view_of

US = "healthguard"
WEIGHT = 10


class Slurm:
    name, settings = "slurm", SlurmSettings
    watched = False

    def __init__(self, world):
        self._world, self.nodes, self._views = world, {}, {}
        self._drained_by = {}
        """The truth: who has drained each node."""
        self._resumes = set()
        """The nodes whose reboot was ordered with nextstate=RESUME."""

    # The truth.

    def we_have_stopped(self, name):
        return self._drained_by.get(name) == US

    we_have_out = we_have_stopped

    def theirs(self, name):
        return None if self._drained_by.get(name, US) == US else self.nodes[name].reason

    def reserved(self, name):
        return "MAINTENANCE" in self.nodes[name].state

    def is_closed(self, name):
        return name in self._drained_by or "DOWN" in self.nodes[name].state

    def leftovers(self, name):
        node = self.nodes[name]
        texts = [text for text in (node.reason, node.extra, node.comment) if "healthguard" in text]
        return texts + [f"Weight={node.weight}"] * (node.weight != WEIGHT)

    # The adapter.

    def view(self, name):
        if name not in self._views:
            self._views[name] = view_of(self.nodes[name])
        return self._views[name]

    def prepare(self, intent):
        return update_for(self.nodes[intent.node], intent)

    def send(self, name, update):
        fields = {key: getattr(update, key) for key in ("weight", "comment", "extra", "reason")}
        self._set(name, **{key: value for key, value in fields.items() if value is not None})
        if update.state == "DRAIN" or (update.reason and update.reason.startswith(US) and name in self._drained_by):
            self._drained_by[name] = US
            self._set(name, add={"DRAIN"})
        elif update.state in ("UNDRAIN", "RESUME"):
            self.resume(name, down_too=update.state == "RESUME")

    def follow_up(self, intent):
        pass

    def reboot(self, name):
        """Runs the adapter's own checks before the reboot. Returns their error."""
        return _run(rebooting.reboot(_Transport(self, self._world), name))

    # slurmd and slurmctld.

    def add(self, machine):
        self.nodes[machine.node] = SlurmNode(machine.node, frozenset({"IDLE"}), WEIGHT, "gpu:2")
        self.machine_up(machine)

    def machine_down(self, machine):
        if "POWERED_DOWN" not in self.nodes[machine.node].state:
            self._set(machine.node, add={"NOT_RESPONDING"})

    def machine_up(self, machine):
        name = machine.node
        if name in self._resumes:
            self._resumes.discard(name)
            self.resume(name)
        remove = {"NOT_RESPONDING", "REBOOT_ISSUED", "DOWN", "POWERED_DOWN", "POWERING_UP"}
        self._set(name, add={"IDLE"}, remove=remove, boot_time=float(int(machine.booted_at)))

    def issue_reboot(self, name, resume=False):
        node = self.nodes[name]
        if resume:
            self._resumes.add(name)
        reason = f"{node.reason} : reboot issued" if name in self._drained_by else "reboot issued"
        self._set(name, add={"DOWN", "REBOOT_ISSUED"}, remove={"IDLE"}, reason=reason)

    def power_down(self, name):
        """`scontrol update state=power_down` drops the drain, whoever set it."""
        self.resume(name)
        self._set(name, add={"POWERED_DOWN"})

    def suspend(self, name):
        """Power saving keeps the drain."""
        self._set(name, add={"POWERED_DOWN"})

    def wake(self, name):
        if "POWERED_DOWN" in self.nodes[name].state:
            self._set(name, add={"POWERING_UP"}, remove={"POWERED_DOWN"})
            self._world.machines[name].boots_at = self._world.tick + 1

    # People.

    def stop(self, name, who):
        """A drain overwrites the reason of the drain before it."""
        self._drained_by[name] = who
        self._set(name, add={"DRAIN"}, reason=f"DO NOT REBOOT, says {who}")

    def resume(self, name, down_too=False):
        self._drained_by.pop(name, None)
        self._set(name, add={"IDLE"} if down_too else (), remove={"DRAIN", "DOWN"} if down_too else {"DRAIN"})
        if "DOWN" not in self.nodes[name].state:
            self._set(name, reason="")

    def reserve(self, name, reserved):
        flags = {"MAINTENANCE", "RESERVED"}
        self._set(name, add=flags if reserved else (), remove=() if reserved else flags)

    def _set(self, name, add=(), remove=(), **fields):
        node = self.nodes[name]
        self.nodes[name] = replace(node, state=node.state.union(add).difference(remove), **fields)
        self._views.pop(name, None)


class _Transport:
    """The part of a transport that the adapter needs for a reboot. Nothing in it waits."""

    def __init__(self, slurm, world):
        self._slurm, self._world = slurm, world

    async def read(self, names):
        return {name: self._slurm.nodes[name] for name in names}

    async def jobs(self, nodes):
        return []

    async def write(self, updates):
        for name, update in updates.items():
            self._slurm.send(name, update)
        return {}

    async def reboot(self, name):
        self._world.repair(self._world.machines[name], "reboot")
        self._slurm.issue_reboot(name)


def _run(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as ended:
        return ended.value
    raise AssertionError("the adapter waited for something")
