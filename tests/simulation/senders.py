"""What reports about a machine: its agent, an exporter and a site's script. Each can be wrong in its own ways.

`world.has(trouble, node)` says whether one of these troubles is going on. happenings.py starts them.
"""

from msgspec.structs import replace

from healthguard.model.repairs import Offers, Purpose, TaskOutcome
from healthguard.model.report import Event, Gpu, Report
from tests.simulation.machines import NO_DRIVER, NO_MANAGER, TICK, number_from, pci_of

MODEL = "NVIDIA H100 80GB HBM3"
IGNORED_SLOT = 1


def _gpus(readings, uuids):
    """The driver numbers the GPUs that it has, so the indexes shift when one is lost."""
    return [
        Gpu(uuids[slot], index, pci_of(slot), MODEL, signals=signals)
        for index, (slot, signals) in enumerate(readings.items())
    ]


def _readings(world, machine):
    readings = {} if world.has("driver install", machine.node) else machine.readings(world.now)
    if world.has("one bad sample", machine.node):
        return {slot: signals | {"vendor_unhealthy": 1} for slot, signals in readings.items()}
    return readings


class Agent:
    """It keeps each event until it is acknowledged, and runs each task at most once."""

    def __init__(self, world, machine):
        self._world, self._machine = world, machine
        self._spool, self._tasks, self._outcome, self._sequence = [], set(), None, 0

    def forget(self):
        """The node was re-imaged, so the state folder is empty."""
        self._spool, self._tasks, self._outcome = [], set(), None

    def ignores(self, slot):
        return slot == IGNORED_SLOT < self._machine.slots and self._world.has("GPU ignored", self._machine.node)

    def log(self, kind, code, slot, fault=None):
        if not self.ignores(slot):
            self._sequence += 1
            pci = None if slot is None else pci_of(slot)
            self._spool.append((Event(kind, str(self._sequence), code, pci, boot_id=self._machine.boot_id), fault))

    def post(self):
        world, machine = self._world, self._machine
        if not machine.up or world.has("agent cut off", machine.node):
            return
        spooled, report = list(self._spool), self._report()
        if world.has("agent duplicated", machine.node):
            world.after(1 + number_from(machine.id, world.tick) % 3, world.controller.post, report)
        directive = world.controller.post(report)
        if directive is None:
            return
        world.promises.agent_heard(machine, [fault for event, fault in spooled if event.boot_id == machine.boot_id])
        if not world.has("agent loses replies", machine.node):
            del self._spool[: len(spooled)]
            self._follow(directive.task)

    def _report(self):
        world, machine = self._world, self._machine
        uuids = machine.gpus
        if world.has("blank UUIDs", machine.node):
            uuids = ["[N/A]", *uuids[1:]]
        readings, is_installing = _readings(world, machine), world.has("driver install", machine.node)
        if self.ignores(IGNORED_SLOT):
            readings[IGNORED_SLOT] = {"ignored": 1}
        # The agent holds a flag back until it has lasted, and while a driver is installed.
        is_settled = world.now - machine.booted_at >= TICK / 2 and not is_installing
        flags = {kind.signal[0]: int(machine.has(kind)) for kind in (NO_DRIVER, NO_MANAGER)}
        return Report(
            machine.node,
            machine.boot_id,
            source="agent",
            signals={name: value for name, value in flags.items() if is_settled or not (value or is_installing)},
            gpus=None if is_installing or machine.has(NO_DRIVER) else _gpus(readings, uuids),
            events=[replace(one, boot_id=None) if one.boot_id == machine.boot_id else one for one, _ in self._spool],
            uptime=world.now - machine.booted_at,
            offers=Offers(world.setup.agent_repairs, world.setup.agent_checks),
            outcome=self._outcome,
            token=machine.node,
        )

    def _follow(self, task):
        if task is None:
            self._outcome = None
        elif task.id not in self._tasks and task.boot_id in (None, self._machine.boot_id):
            self._tasks.add(task.id)
            if task.purpose is Purpose.CHECK:
                self._world.promises.check_started(self._machine)
                self._outcome = TaskOutcome(task.id, not any(fault.cure for fault in self._machine.faults))
            else:
                self._outcome = TaskOutcome(task.id, True)
                self._world.repair(self._machine, task.name)


class Exporter:
    """It knows no boot and no event. Through a Prometheus, its values can be a tick old."""

    def __init__(self, world, machine, old_xid=None):
        """Its gauge shows `old_xid` for a busy GPU 0 until the next boot."""
        self._world, self._machine, self._last = world, machine, None
        self._old_xid = {machine.boot_id: old_xid}

    def post(self):
        world, machine = self._world, self._machine
        readings = _readings(world, machine)
        if world.has("exporter stuck", machine.node):
            readings = {slot: signals | {"temperature": 62} for slot, signals in readings.items()}
        uuids = machine.former_gpus if world.has("exporter has old UUIDs", machine.node) else machine.gpus
        report = Report(machine.node, source="dcgm", gpus=_gpus(readings, uuids), omits_free=True)
        if (code := self._old_xid.get(machine.boot_id)) and 0 in readings:
            report.gpus[0].last_xid = code
            report.gpus[0].signals |= {"util": 0.9, "ecc_uncorrectable": 0}
        before, self._last = self._last, report if machine.up else None
        if report := before if world.has("exporter late", machine.node) else self._last:
            world.controller.post(report)


class Script:
    """A site's own script. It sends a boot id, in its own way, and nothing else of use."""

    def __init__(self, world, machine):
        self._world, self._machine = world, machine

    def post(self):
        world, machine = self._world, self._machine
        if not machine.up:
            return
        if world.has("script drops dashes", machine.node):
            boot_id = machine.boot_id.replace("-", "").upper()
        elif world.has("script uses boot time", machine.node):
            boot_id = str(int(machine.booted_at))
        elif world.has("script has old boot id", machine.node):
            boot_id = machine.former_boot_id if world.now - machine.booted_at < 3 * TICK else machine.boot_id
        else:
            return
        world.controller.post(Report(machine.node, boot_id, source="script", token=machine.node))
