"""Tells whether the machine behind a node is still the same one, and makes its faults follow it.

The evidence, with the strongest first:

1. its GPUs' UUIDs, in a report that is known not to be an old one;
2. the same boot;
3. a scheduler's `machine_id` or `hardware_id`. If either has changed, it is another machine. But if only the
   hardware id has changed and the Node has stayed, the GPUs decide.

A blank is no evidence. A Node that is made again without any evidence counts as the same machine, until a report lists
its GPUs.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.records import FormerMachine, Listing
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, Node
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.absence import RepairHistory
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.reboots import BOOT_TIME_JITTER
from healthguard.core.undo import UndoDict, UndoLog, UndoSet
from healthguard.model.findings import HOLD, SYSTEM_RULES, Finding
from healthguard.model.hosts import normal, short
from healthguard.model.identifiers import gpu_uuid, same_boot, uuid_key
from healthguard.model.report import Report
from healthguard.model.scheduling import NodeView, Owner

REPLACED = "another machine has its name now"
KEEP_AT_LEAST = 86_400.0
MAX_FORMER = 4
MAX_INHERITED = 64


class MachineTracker:
    """Owns each node's `listings` ids, `former` and `inherited`. `NodeSync` gives it views, and `Core` reports."""

    def __init__(self, engine: RuleEngine, planner: Planner, history: RepairHistory, undo: UndoLog, now: float) -> None:
        self._started = now
        self._engine, self._fleet, self._planner, self._history = engine, engine.fleet, planner, history
        self._keep_for = max(history.remember, KEEP_AT_LEAST)
        """How long the findings and the history of a machine that has left are kept."""
        self.watched = UndoSet[str](undo)
        """The nodes whose reports must be shown to `admits`: it is not sure, or was not lately, who sends them."""
        self.departed = UndoDict[str, FormerMachine](undo)
        """The machines that have left with findings, by each of their ids and GPU UUIDs."""
        self._followed = UndoDict[str, int](undo)
        """A cache: each node's `_stamp` when its GPUs were last compared with those that have left."""
        machines: list[FormerMachine] = []
        for node in self._fleet.nodes.values():
            record = node.record
            if record.unsure_since is not None or record.former:
                self.watched.add(node.key)
            machines += [*record.former, *([] if record.removed is None else [_as_departed(node)])]
        for machine in sorted(machines, key=lambda machine: machine.left):
            self._index(machine)

    # Node views.

    def see(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Call it before anything else is taken from the view."""
        known = listing_of(node, scheduler)
        was_away, unsure = node.record.removed is not None, node.record.unsure_since is not None
        made_again = was_away or is_made_again(known, view)
        if not made_again and _with_ids(known, view) == known:
            return
        if made_again and view.stopped_by is Owner.US and (plan := self._planner.edit(node.key)):
            # The copied cordon must be confirmed again, for this Node.
            plan.confirmed.pop(scheduler, None)
        if was_away:
            self._unindex(_as_departed(node))
        boots = node.record.boots
        in_same_boot = same_boot(view.boot_id, boots.shown.get(scheduler))
        if boots.is_over(view.boot_id) and not in_same_boot:
            # A saved copy brings the boot and the ids of the time when it was saved.
            view = replace(view, machine_id=None, hardware_id=None)
        differs = not known.outdated and _ids_differ(known, view)
        # A new motherboard changes the hardware id, while the Node and its GPUs stay. So the GPUs must decide.
        is_new_board = not made_again and not _ids_differ(known, replace(view, hardware_id=None))
        is_early = is_new_board and not _reports_from(node, view.boot_id)
        if differs and not is_early and not in_same_boot and not self._reports_same_gpus(node, view.boot_id):
            self._replace(node, view.boot_id, now, same_node=is_new_board)
            known = Listing(scheduler)
        elif differs or (made_again and not in_same_boot and not _ids_prove_same(known, view)):
            if not unsure:
                self._fleet.update(node, unsure_since=now)
            self.watched.add(node.key)
        listing = _with_ids(known, view)
        if made_again:
            listing = replace(listing, marked=(), copied_boot=view.boot_id if boots.is_over(view.boot_id) else None)
        set_listing(self._engine, node, listing)
        if was_away:
            restore.revive(self._engine, node, now)

    def follow_ids(self, node: Node, view: NodeView, now: float) -> None:
        """Gives the node the findings of a machine that has left, if it has that machine's ids."""
        for token in _tokens_of(view):
            machine = self.departed.get(token)
            if not machine or not _not_inherited(node, machine.findings):
                continue
            others = (other for other in self._fleet.nodes.values() if other is not node and other.record.schedulers)
            # Some firmware gives the same id to every machine.
            shared = any(token in _tokens_of(one) for other in others for one in other.record.listings)
            if not shared and not any(_ids_differ(one, view) for one in machine.listings):
                self._inherit(node, machine, machine.findings, now)

    def leave(self, node: Node, now: float) -> None:
        """The node has left its last scheduler."""
        restore.retire(self._engine, node, now)
        self._index(_as_departed(node))

    def released(self, node: Node) -> None:
        """A person has released the node. If it is away, it comes back without its findings."""
        self._fleet.update(node, hold=None, retired=[])
        self._unindex(_as_departed(node))

    # Reports.

    def admits(self, report: Report, now: float) -> bool:
        """Call it before the report is taken. False for old values of the machine that the node no longer is."""
        node = self._fleet.find(report.node)
        if node is None or node.key not in self.watched:
            return True
        record, wait = node.record, self._engine.timing.stale_after
        uuids = {uuid_key(uuid) for gpu in report.gpus or () if (uuid := gpu_uuid(gpu.uuid))}
        former = record.former[-1] if record.former and now - record.former[-1].left < wait else None
        if former and same_boot(report.boot_id, former.boot_id):
            # It is a late one of the former machine, if a scheduler shows that the new one has another boot.
            boots = (view.boot_id for view in self._planner.views.get(node.key, {}).values())
            if any(boot_id and not same_boot(boot_id, former.boot_id) for boot_id in boots):
                return False
        if not uuids or record.boots.is_over(report.boot_id):
            return True
        if former and not uuids.isdisjoint(former.gpus) and not _dated_after(report, former.boot_id):
            # An exporter or a Prometheus can go on giving the former machine's values for a while.
            return bool(report.events)
        if record.unsure_since is None:
            self.watched.put(node.key, former is not None)
            return True
        known = set(_uuids_of(node))
        if known and known.isdisjoint(uuids):
            self._replace(node, report.boot_id or self._fleet.boot_of(node), now, keep_listings=True, same_node=True)
        elif not known or report.boot_id or now - record.unsure_since >= wait:
            self._fleet.update(node, unsure_since=None)
        return True

    def follow_gpus(self, node: Node, report: Report, now: float) -> None:
        """Call it after a report. A GPU brings its own findings, and most of a machine's GPUs bring all of them.

        A node can claim any UUID. So the findings are only copied, and the machine that has left keeps them.
        """
        if not report.gpus or node.record.removed is not None or self._followed.get(node.key) == self._stamp(node):
            return
        self._followed[node.key] = self._stamp(node)
        arrived: dict[str, tuple[FormerMachine, set[str]]] = {}
        for uuid, gpu in node.by_uuid.items():
            machine = self.departed.get(uuid_key(uuid))
            if machine and gpu.record.listed and gpu.record.missing is None and self._came_from(gpu, machine):
                arrived.setdefault(machine.key, (machine, set()))[1].add(uuid_key(uuid))
        for machine, uuids in arrived.values():
            whole = 2 * len(uuids) > len(machine.gpus)
            findings = tuple(one for one in machine.findings if whole or _uuid_at_fault(one) in uuids)
            if _not_inherited(node, findings) and self._reported_elsewhere(node, uuids, now):
                self._followed.pop(node.key, None)
            elif _not_inherited(node, findings):
                self._inherit(node, machine, findings, now)

    def _stamp(self, node: Node) -> int:
        """It changes whenever the node's GPUs may have."""
        return int(self._fleet.revision.data.item(node.row))

    def _came_from(self, gpu: GpuSubject, machine: FormerMachine) -> bool:
        """A GPU that was here while the other machine still had it is another GPU with the same UUID."""
        away = self._fleet.nodes.get(machine.key)
        last_there = min(machine.left, away.reported or machine.left) if away else machine.left
        arrived, heard = gpu.record.arrived or 0, gpu.node.boot_heard
        if 0 <= arrived - self._started < self._engine.timing.stale_after and heard and heard.started is not None:
            # The database may be new, so that every GPU seems to arrive. None is put into a running machine.
            boot_id = self._fleet.boot_of(gpu.node)
            if not any(same_boot(boot_id, one.boot_id) for one in machine.findings):
                arrived = min(arrived, heard.started + BOOT_TIME_JITTER)
        return arrived >= last_there or machine in gpu.node.record.former

    def _reported_elsewhere(self, node: Node, uuids: set[str], now: float) -> bool:
        """One node's token is not believed, because it could then keep a sick machine's fault from following it."""
        since, by_token = now - self._engine.timing.stale_after, self._fleet.report_times.by_token
        live = (one for one in self._fleet.nodes.values() if one.present and (one.reported or 0) > since)
        others = list(islice((one for one in live if one is not node and not uuids.isdisjoint(_uuids_of(one))), 2))
        return len(others) > 1 or any(not by_token.at(one.row) for one in others)

    def _inherit(self, node: Node, machine: FormerMachine, findings: tuple[Finding, ...], now: float) -> None:
        new = _not_inherited(node, findings)
        self._fleet.update(node, inherited=(*node.record.inherited, *(one.id for one in new))[-MAX_INHERITED:])
        if any(one.rule == HOLD for one in new) and not self._engine.findings.get(HOLD, node):
            self._fleet.update(node, hold=machine.hold)
        self._history.copy(machine.key, node.key, restore.inherit(self._engine, node, new, now))

    # Replacements.

    def _reports_same_gpus(self, node: Node, boot_id: str | None) -> bool:
        """Whether reports from this new boot have already listed the GPUs that the node had before it."""
        rebooted = node.rebooted
        if rebooted is None or not _reports_from(node, boot_id) or any(_swapped_since(node, rebooted)):
            return False
        lists = (one for (scope, _), one in node.device_lists.items() if scope is GpuSubject.scope)
        rows = {row for one in lists if one.time >= rebooted for row in one.rows}
        known = [gpu for gpu in node.gpus if gpu.record.identity.uuid]
        return bool(known) and all(gpu.row in rows for gpu in known if not self._engine.findings.of(gpu)) and bool(rows)

    def _replace(
        self, node: Node, boot_id: str | None, now: float, keep_listings: bool = False, same_node: bool = False
    ) -> None:
        """The node is another machine now. Only what is known to have come from the new one stays."""
        engine, fleet, record = self._engine, self._fleet, node.record
        rebooted = node.rebooted if _reports_from(node, boot_id) else None
        times = (record.unsure_since, record.removed, rebooted, now - engine.timing.stale_after)
        arrived = min(time for time in times if time is not None)
        # If the new machine has reported already, its GPUs were taken for replacements, and its others are missing.
        swapped = list(_swapped_since(node, arrived))
        gpus = [*swapped, *_uuids_of(node, only_missing=bool(swapped))]
        own = [one for one in node.findings.values() if one.finding.node]
        old = [one for one in own if not _is_of_new_machine(one, boot_id, arrived)]
        plan = self._planner.plans.get(node.key)
        if same_node and plan and any(one.since < arrived for one in plan.confirmed.values()):
            # The Node and its cordon have stayed. Work on the hardware is what a hold is for, so it stays too.
            old = [one for one in old if one.rule.name != HOLD]
        machine = FormerMachine(
            key=f"{node.key}@{now!r}",
            left=now,
            listings=() if keep_listings else tuple(replace(one, marked=()) for one in record.listings),
            gpus=tuple(gpus),
            boot_id=None if keep_listings or rebooted else fleet.boot_of(node),
            findings=(*record.retired, *restore.worth_keeping(old)),
            hold=record.hold,
        )
        if record.removed is not None:
            self._unindex(_as_departed(node))
        for active in old:
            engine.findings.close(active, now, REPLACED)
        restore.forget_devices(engine, node, now)
        engine.findings.kept.change(node, lambda event: event if same_boot(event.boot_id, boot_id) else None)
        listings = record.listings if keep_listings else tuple(replace(one, outdated=True) for one in record.listings)
        fleet.update(node, former=(*record.former[1 - MAX_FORMER :], machine), listings=listings, unsure_since=None)
        fleet.update(node, retired=[], released=[], inherited=(), recent=[], versions={}, replacements=[], pasts={})
        fleet.update(node, hold=record.hold if engine.findings.get(HOLD, node) else None)
        engine.clearer.reset_counts(node)
        engine.staleness.restart(now, node)
        if plan := self._planner.edit(node.key):
            plan.confirmed.clear()
            self._planner.invalidate_writes(node.key)
        self._history.move(node.key, machine.key)
        self.watched.add(node.key)
        self._index(machine)

    # The machines that have left.

    def _index(self, machine: FormerMachine) -> None:
        """Only the last place at which a machine was seen counts. If it left that one healthy, it brings nothing."""
        if machine.findings:
            self._followed.clear()
        for token in _all_tokens(machine):
            if machine.findings:
                self.departed[token] = machine
            else:
                self.departed.pop(token, None)

    def _unindex(self, machine: FormerMachine) -> None:
        for token in [token for token, one in self.departed.items() if one.key == machine.key]:
            del self.departed[token]

    def is_remembered(self, node: Node, now: float) -> bool:
        """Whether a node that has left must be kept, because its machine may come back with something to remember."""
        record = node.record
        has_past = record.retired or record.inherited or self._history.has_past(node.key)
        recent = record.removed is not None and now - record.removed < self._keep_for
        return bool(recent and has_past) or any(one.findings for one in record.former)

    def forget(self, node: Node, now: float) -> None:
        """The next machine of this name must not get the node's history. Its GPUs keep theirs."""
        self._unindex(_as_departed(node))
        self.watched.discard(node.key)
        self._history.move(node.key, f"{node.key}@{now!r}")
        restore.forget(self._engine, node, now)

    def forget_former_machines(self, now: float) -> None:
        wait = self._engine.timing.stale_after
        for node in [node for node in self._fleet.nodes.values() if node.record.former]:
            former = node.record.former
            if old := [one for one in former if now - one.left >= (self._keep_for if one.findings else wait)]:
                self._fleet.update(node, former=tuple(one for one in former if one not in old))
        for token in [token for token, one in self.departed.items() if now - one.left >= self._keep_for]:
            del self.departed[token]


def listing_of(node: Node, scheduler: str) -> Listing:
    return next((one for one in node.record.listings if one.scheduler == scheduler), None) or Listing(scheduler)


def set_listing(engine: RuleEngine, node: Node, listing: Listing) -> None:
    if listing != listing_of(node, listing.scheduler):
        others = (one for one in node.record.listings if one.scheduler != listing.scheduler)
        engine.fleet.update(node, listings=(*others, listing))


def is_made_again(known: Listing, view: NodeView) -> bool:
    return known.uid is not None and view.uid not in (known.uid, None)


def _with_ids(known: Listing, view: NodeView) -> Listing:
    """An id that is blank for a while is not forgotten."""
    ids = view.uid or known.uid, view.machine_id or known.machine_id, view.hardware_id or known.hardware_id
    if ids == (known.uid, known.machine_id, known.hardware_id):
        return known
    return replace(known, uid=ids[0], machine_id=ids[1], hardware_id=ids[2], outdated=False)


def _ids_differ(known: Listing, view: NodeView) -> bool:
    pairs = (known.machine_id, view.machine_id), (known.hardware_id, view.hardware_id)
    return any(old and new and old != new for old, new in pairs)


def _ids_prove_same(known: Listing, view: NodeView) -> bool:
    """Some providers make their id from the node's name, so that a replacement has it too."""
    if view.hardware_id and view.hardware_id == known.hardware_id:
        return True
    machine_id = view.machine_id or ""
    is_name = short(normal(machine_id.rpartition("/")[2])) == short(normal(view.name))
    return machine_id == known.machine_id and not is_name


def _tokens_of(ids: Listing | NodeView) -> list[str]:
    return [f"{kind} {one}" for kind, one in (("machine", ids.machine_id), ("hardware", ids.hardware_id)) if one]


def _all_tokens(machine: FormerMachine) -> list[str]:
    return [*machine.gpus, *(token for listing in machine.listings for token in _tokens_of(listing))]


def _as_departed(node: Node) -> FormerMachine:
    record = node.record
    gpus = tuple(_uuids_of(node))
    return FormerMachine(
        node.key, record.removed or 0.0, record.listings, gpus, None, tuple(record.retired), record.hold
    )


def _not_inherited(node: Node, findings: tuple[Finding, ...]) -> list[Finding]:
    return [one for one in findings if one.id not in node.record.inherited]


def _uuids_of(node: Node, only_missing: bool = False) -> Iterator[str]:
    """A GPU that is known only from an event is left out. It may have fallen off the bus before any report."""
    for gpu in node.gpus:
        record = gpu.record
        if record.listed and record.identity.uuid and (record.missing is not None or not only_missing):
            yield uuid_key(record.identity.uuid)


def _swapped_since(node: Node, time: float) -> Iterator[str]:
    return (uuid_key(one.old.uuid) for one in node.record.replacements if one.time >= time and one.old.uuid)


def _uuid_at_fault(finding: Finding) -> str | None:
    gpu = finding.evidence.gpu
    return uuid_key(gpu.uuid) if gpu and gpu.uuid else None


def _reports_from(node: Node, boot_id: str | None) -> bool:
    return same_boot(node.record.boots.shown.get(REPORTS), boot_id)


def _dated_after(report: Report, boot_id: str | None) -> bool:
    return report.boot_id is not None and not same_boot(report.boot_id, boot_id)


def _is_of_new_machine(active: ActiveFinding, boot_id: str | None, arrived: float) -> bool:
    finding, subject = active.finding, active.subject
    if finding.rule in SYSTEM_RULES:
        unsure_since = active.nodes[0].record.unsure_since
        return finding.rule == HOLD and unsure_since is not None and finding.opened > unsure_since
    if isinstance(subject, GpuSubject) and subject.record.missing is not None:
        return False
    return same_boot(finding.boot_id, boot_id) and finding.repaired is None and finding.last_seen >= arrived
