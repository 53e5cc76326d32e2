"""All that can happen in a story. To add something, write one more function here.

Each takes the world, a machine, and a number with which it makes its choices. If it does not fit the moment, it does
nothing, so any happening can be left out of a story.
"""

import copy

from healthguard.core.options import Mode
from healthguard.model.commands import Command
from tests.core.world import Store
from tests.simulation.controller import InjectedError
from tests.simulation.machines import (
    ABSENT,
    BAD_MEMORY,
    DEAD_DISK,
    HOT,
    NO_DRIVER,
    NO_FABRIC,
    NO_MANAGER,
    OFF_THE_BUS,
    REMAP_FAILED,
    REPAIRS,
    TICK,
    VENDOR_FAILS,
    Fault,
    Machine,
)
from tests.simulation.senders import Exporter

HAPPENINGS = {}


def happening(function):
    HAPPENINGS[function.__name__] = function
    return function


def _pick(choice, *variants):
    return variants[choice % len(variants)]


def _ticks(choice):
    return choice // 12 % 5


def _scheduler(world, machine, choice):
    listing = world.listing(machine.node)
    return _pick(choice // 60, *listing) if listing else None


# Faults.


def _break(world, machine, kind, choice, cure):
    slot = None if kind.of_node else choice // 6 % machine.slots
    if not (machine.up or kind is ABSENT) or any(fault.slot == slot for fault in machine.faults):
        return None
    fault = Fault(kind, slot, cure, hides=choice // 3 % 2 == 1 and kind is not HOT and not kind.of_node)
    world.promises.broke(machine, fault)
    machine.faults.append(fault)
    machine.suspect, machine.times_broken = True, machine.times_broken + 1
    where = "" if kind.of_node else f" on GPU {slot}"
    world.log(f"{machine.node}: {kind.name}{where}" + (f", which needs a {cure}" if cure else ""))
    if kind.event:
        world.agents[machine.node].log(*kind.event, slot, fault)
        world.agents[machine.node].post()
    return fault


@happening
def gpu_falls_off_the_bus(world, machine, choice):
    _break(world, machine, OFF_THE_BUS, choice, _pick(choice, *REPAIRS))


@happening
def memory_error(world, machine, choice):
    _break(world, machine, BAD_MEMORY, choice, "reboot")


@happening
def remap_fails(world, machine, choice):
    _break(world, machine, REMAP_FAILED, choice, "swap")


@happening
def gpu_overheats(world, machine, choice):
    def cool():
        if fault in machine.faults:
            machine.faults.remove(fault)
            world.log(f"{machine.node} is cool again")

    if fault := _break(world, machine, HOT, choice, None):
        world.after(3 + _ticks(choice), cool)


@happening
def host_fails(world, machine, choice):
    kind = _pick(choice // 12, DEAD_DISK, NO_DRIVER, DEAD_DISK, NO_DRIVER, NO_MANAGER)
    _break(world, machine, kind, choice, _pick(choice, *REPAIRS))


@happening
def vendor_sees_a_fault(world, machine, choice):
    _break(world, machine, _pick(choice // 12, VENDOR_FAILS, NO_FABRIC), choice, _pick(choice, *REPAIRS))


@happening
def gpu_does_not_come_up(world, machine, choice):
    """After a reboot, or on a new machine, which no report has shown with that GPU."""
    if choice // 12 % 2:
        machine = _replace(world, machine, 1)
    else:
        world.log(f"someone does a reboot of {machine.node}")
        world.shut_down(machine, "reboot", 1)
    if machine.slots > 1:
        _break(world, machine, ABSENT, choice, _pick(choice, *REPAIRS))


FAULTS = tuple(HAPPENINGS)


# Senders.


@happening
def application_error(world, machine, choice):
    if machine.up:
        world.agents[machine.node].log("xid", 13, choice % machine.slots)
        world.agents[machine.node].post()


@happening
def network_trouble(world, machine, choice):
    world.begin(_pick(choice, "agent cut off", "agent loses replies", "agent duplicated"), machine.node, _ticks(choice))


@happening
def blank_uuid(world, machine, choice):
    world.begin("blank UUIDs", machine.node, 1 + choice % 2)


@happening
def exporter_trouble(world, machine, choice):
    if machine.node in world.exporters:
        trouble = _pick(choice, "exporter stuck", "exporter late", "exporter has old UUIDs")
        world.begin(trouble, machine.node, 2 + 2 * _ticks(choice))


@happening
def exporter_has_an_old_xid(world, machine, choice):
    """A gauge starts empty at each boot, so only a machine that has run for long can have an old Xid."""
    if machine.up and not machine.boots and machine.node not in world.exporters:
        world.log(f"the exporter of {machine.node} is scraped for the first time, and shows an Xid 79 of long ago")
        world.exporters[machine.node] = Exporter(world, machine, old_xid=79)
        # It gets a finding, and so can be an incident of its own.
        machine.times_broken += 1


@happening
def bad_sample(world, machine, choice):
    """The vendor's check fails every GPU, once. The agent may be cut off just after that."""
    if not machine.had_bad_sample:
        machine.had_bad_sample = True
        world.begin("one bad sample", machine.node, 0)
        (world.exporters if machine.node in world.setup.exporters else world.agents)[machine.node].post()
        world.controller.settle(tick=True)
        if choice % 2:
            world.begin("agent cut off", machine.node, 3)


@happening
def gpu_is_ignored(world, machine, choice):
    world.begin("GPU ignored", machine.node, 2 + 2 * _ticks(choice))


@happening
def site_script(world, machine, choice):
    trouble = _pick(choice, "script drops dashes", "script uses boot time", "script has old boot id")
    world.begin(trouble, machine.node, 1 + 2 * _ticks(choice))


@happening
def node_shows_old_boot(world, machine, choice):
    def show(boot_id=None):
        if machine.node in world.kubernetes.nodes and world.machines[machine.node] is machine:
            world.log(f"the Node {machine.node} shows its {'former' if boot_id else 'true'} boot id")
            world.kubernetes.show_boot(machine, boot_id or machine.boot_id)

    if machine.boots and machine.up:
        show(machine.former_boot_id)
        world.after(1, show)


# People.


@happening
def someone_reboots(world, machine, choice):
    repair = _pick(choice, "reboot", "reboot", "power-cycle", "swap")
    world.log(f"someone does a {repair} of {machine.node}")
    world.shut_down(machine, repair, 1 + _ticks(choice) % 3)


@happening
def colleague_stops_node(world, machine, choice):
    def lift():
        if machine.node in scheduler.nodes and scheduler.theirs(machine.node):
            world.log(f"bo returns {machine.node} in {scheduler.name}")
            scheduler.resume(machine.node)

    if scheduler := _scheduler(world, machine, choice):
        world.log(f"bo stops {machine.node} in {scheduler.name}")
        scheduler.stop(machine.node, "bo")
        world.after(2 + 2 * _ticks(choice), lift)


@happening
def reservation(world, machine, choice):
    if machine.node in world.slurm.nodes:
        world.log(f"{machine.node} is in a MAINT reservation for {2 + _ticks(choice)} minutes")
        world.slurm.reserve(machine.node, True)
        world.after(2 + _ticks(choice), world.slurm.reserve, machine.node, False)


@happening
def someone_removes_our_stop(world, machine, choice):
    def remove():
        if machine.node in scheduler.nodes and scheduler.we_have_stopped(machine.node):
            world.log(f"someone removes our stop from {machine.node} in {scheduler.name}")
            world.promises.stop_removed(world.machines[machine.node])
            scheduler.resume(machine.node)

    if scheduler := _scheduler(world, machine, choice):
        remove()
        if choice % 2:
            world.after(2, remove)


@happening
def hold(world, machine, choice):
    if world.command(Command.HOLD, machine.node):
        world.promises.held(machine)


@happening
def release(world, machine, choice):
    world.release(machine)


@happening
def planned_work(world, machine, choice):
    command, ticks = _pick(choice, Command.MAINTENANCE, Command.MAINTENANCE, Command.SILENCE), 1 + _ticks(choice)
    if world.command(command, machine.node, seconds=ticks * TICK):
        world.begin(str(command), machine.node, ticks)


@happening
def pause(world, machine, choice):
    if world.command(Command.PAUSE):
        world.after(1 + _ticks(choice), world.command, Command.UNPAUSE)


# Robots and autoscalers.


@happening
def driver_installer(world, machine, choice):
    """k8s-driver-manager cordons, fails to unload the driver, and uncordons."""
    kubernetes, node, label = world.kubernetes, machine.node, "nvidia.com/gpu.deploy.device-plugin"

    def finish(uid):
        if node in kubernetes.nodes and kubernetes.view(node).uid == uid:
            world.log(f"the driver installer uncordons {node}")
            if kubernetes.we_have_stopped(node):
                world.promises.stop_removed(machine, by_robot=world.promises.is_calm(node))
            kubernetes.resume(node, "kubectl")
            kubernetes.label(node, label, "true")

    if node in kubernetes.nodes and not world.has("driver install", node):
        world.begin("driver install", node, 1)
        kubernetes.label(node, label, "paused-for-driver-upgrade")
        kubernetes.stop(node, "the driver installer")
        world.after(1, finish, kubernetes.view(node).uid)


@happening
def reboot_tool(world, machine, choice):
    """As kured does, it cordons, and uncordons once the node is back. On Slurm it is a reboot with nextstate=RESUME."""
    node = machine.node

    def uncordon(boots):
        if machine.up and machine.boots == boots + 1 and node in world.kubernetes.nodes:
            world.log(f"the reboot tool uncordons {node}")
            if world.kubernetes.we_have_stopped(node):
                world.promises.stop_removed(machine, by_robot=True)
            world.kubernetes.resume(node, "kured")

    if machine.up:
        world.log(f"a reboot tool reboots {node}")
        if node in world.kubernetes.nodes:
            world.kubernetes.stop(node, "the reboot tool")
        if node in world.slurm.nodes:
            world.slurm.issue_reboot(node, resume=True)
        world.shut_down(machine, "reboot", 1)
        world.after(2, uncordon, machine.boots)


@happening
def power_down(world, machine, choice):
    def wake():
        if "POWERED_DOWN" in slurm.nodes[node].state and not slurm.is_closed(node):
            world.log(f"Slurm wakes {node} for a job")
            slurm.wake(node)

    slurm, node = world.slurm, machine.node
    if world.schedulers_of(node) == [slurm] and machine.up:
        world.log(f"{'someone powers down' if choice % 2 else 'power saving suspends'} {node}")
        (slurm.power_down if choice % 2 else slurm.suspend)(node)
        world.shut_down(machine, "power-cycle", None)
        world.after(2 + _ticks(choice), wake)


@happening
def cloud_deletes_node_when_down(world, machine, choice):
    if machine.node in world.setup.kubernetes:
        machine.deleted_when_down = 1 + _ticks(choice)
        world.log(f"from now on, the Node {machine.node} is gone for {machine.deleted_when_down} minutes at a reboot")


@happening
def node_is_created_again(world, machine, choice):
    def register():
        current = world.machines[machine.node]
        if current.up and machine.node not in world.kubernetes.nodes:
            world.log(f"the kubelet registers {machine.node} again")
            world.kubernetes.add(current)

    if machine.node in world.kubernetes.nodes:
        world.log(f"the Node {machine.node} is deleted")
        world.kubernetes.delete(machine.node)
        world.promises.node_deleted(machine)
        world.after(_ticks(choice), register) if _ticks(choice) else register()


@happening
def node_is_saved_and_restored(world, machine, choice):
    kubernetes, node = world.kubernetes, machine.node

    def restore(saved):
        if machine.up and node in kubernetes.nodes and world.machines[node] is machine:
            world.log(f"the Node {node} is made again from the saved copy")
            kubernetes.delete(node)
            kubernetes.create_from(saved)
            kubernetes.show_boot(machine, machine.boot_id)
            world.promises.node_deleted(machine)
            machine.suspect |= bool(kubernetes.leftovers(node))

    if node in kubernetes.nodes:
        world.log(f"someone saves a copy of the Node {node}")
        world.after(1 + 2 * _ticks(choice), restore, kubernetes.save(node))


@happening
def re_image(world, machine, choice):
    world.log(f"{machine.node} is re-imaged")
    world.shut_down(machine, "reboot", 2)
    world.agents[machine.node].forget()
    if choice % 2 and machine.node in world.kubernetes.nodes:
        world.kubernetes.delete(machine.node)
        world.promises.node_deleted(machine)


@happening
def machine_is_replaced(world, machine, choice):
    """The new one may have fewer GPUs by design. Its schedulers then agree, though a label may be wrong."""
    slots, labelled = _pick(choice // 3, (2, None), (2, None), (1, None), (1, 2))
    _replace(world, machine, 1 + choice % 3, slots, labelled)


def _replace(world, machine, ticks, slots=2, labelled=None):
    node = machine.node
    label = f", labelled with {labelled}" if labelled else ""
    world.log(f"another machine takes the name {node}" + f", with one GPU{label}" * (slots == 1))
    world.shut_down(machine, "reboot", None)
    if node in world.kubernetes.nodes:
        world.kubernetes.delete(node)
    new = Machine(node, machine.generation + 1, world.now, slots, labelled, up=False, boots_at=world.tick + ticks)
    # Slurm does not say that it is another machine, so the node has to be verified.
    new.suspect = machine.suspect and node in world.slurm.nodes
    world.install(new)
    return new


# Policies.


@happening
def policy_file_is_away(world, machine, choice):
    before = world.policy_name
    world.set_policy(_pick(choice, "no Xid file", "no signal file", "empty Xid file"))
    if choice % 5 == 0 and world.controller.core:
        world.log("the controller restarts")
        world.stop_controller(0)
    world.settle()
    world.now += 3
    world.set_policy(before)


@happening
def rules_are_renamed(world, machine, choice):
    world.set_policy("usual" if world.policy_name == "renamed" else "renamed")


@happening
def bad_rule(world, machine, choice):
    world.set_policy("bad rule")
    world.after(2 + _ticks(choice), world.set_policy, "usual")


# The controller and what it depends on.


@happening
def scheduler_trouble(world, machine, choice):
    if scheduler := _scheduler(world, machine, choice):
        trouble = _pick(choice, "scheduler down", "scheduler slow", "scheduler loses replies")
        world.begin(trouble, scheduler.name, _ticks(choice))


@happening
def database_is_down(world, machine, choice):
    world.begin("database down", None, choice % 3)


@happening
def controller_restarts(world, machine, choice):
    world.log(f"the controller is killed, and is back in {_ticks(choice)} minutes")
    world.stop_controller(_ticks(choice))


@happening
def controller_crashes_in_a_decision(world, machine, choice):
    world.controller.crash_at = _pick(choice, "commit", "act")


@happening
def bug_in_a_decision(world, machine, choice):
    """The next decision that has a message to send raises an exception at its very end."""
    core = world.controller.core

    def take():
        if not core._changes.deliveries:
            return type(core._changes).take(core._changes)
        del core._changes.take
        world.log("a decision raises an exception")
        raise InjectedError

    if core:
        core._changes.take = take


@happening
def fail_over(world, machine, choice):
    """The leader freezes. Its writes arrive after the next leader has begun."""
    if world.controller.core:
        late = [write for link in world.controller.links.values() for write in link.frozen_writes()]
        world.log(f"the leader freezes with {len(late)} writes on their way, and a standby takes over")
        world.controller.crash()
        world.start_controller(took_over=True)
        for scheduler, node, change in late:
            if node in scheduler.nodes and not scheduler.theirs(node):
                scheduler.send(node, change)
        world.controller.settle(tick=True)


@happening
def dry_run(world, machine, choice):
    def restart(mode):
        world.log(f"the controller restarts in mode {mode}")
        world.mode = mode
        world.stop_controller(0)

    restart(_pick(choice, Mode.OBSERVE, Mode.NOTIFY))
    world.after(1 + _ticks(choice), restart, Mode.ENFORCE)


def _replace_database(world, store, backup):
    world.controller.crash()
    world.controller.store = store
    world.promises.database_replaced(backup)
    world.start_controller()


@happening
def database_is_lost(world, machine, choice):
    world.log("the database is lost")
    _replace_database(world, Store(), None)


@happening
def backup_is_restored(world, machine, choice):
    def restore(store, backup, tick):
        world.log(f"the backup of minute {tick} is restored")
        _replace_database(world, store, backup)

    backup = copy.deepcopy(world.controller.store), world.promises.backup(), world.tick
    world.after(1 + 3 * _ticks(choice), restore, *backup)
