"""Checks that each source of a node has one boot id."""

from healthguard.model.checkup import DoctorProblem, Level
from healthguard.tools.doctor.snapshot import FleetSnapshot


def check_boot_ids(snapshot: FleetSnapshot) -> list[DoctorProblem]:
    senders, problems = [one for one in snapshot.collected.senders if one.alternates], []
    for source in sorted({one.source for one in senders}):
        whose = f"the reports of '{source}'" if source else "the reports without a `source`"
        summary = f"{whose} go back and forth between two boot ids, which can look like a reboot"
        fix = "give each script a `source` of its own, or let all send /proc/sys/kernel/random/boot_id"
        nodes = tuple(sorted(one.node for one in senders if one.source == source))
        problems.append(DoctorProblem(Level.WARNING, "boots.alternate", summary, fix, nodes))
    return problems
