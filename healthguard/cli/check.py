"""`healthguard check`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, OptionalConfig, Policies, print_json

if TYPE_CHECKING:
    from healthguard.model.status import NodeStatus
    from healthguard.policy.rules import Policy


def check(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Logs, scrapes, tool output; - is stdin.")
    ] = None,
    policy: Policies = None,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="The node that the files are about; picks one of several.")
    ] = None,
    config: OptionalConfig = None,
    as_json: Json = False,
) -> None:
    """Give the verdict on this machine, or on saved logs and tool output.

    Exits 0 for healthy, 1 for degraded, 2 for unhealthy, and 3 for unknown or unusable input.
    """
    from healthguard.adapters.formats.saved import parse_saved
    from healthguard.agent.settings import default_node, node_name_error
    from healthguard.cli import inputs
    from healthguard.terminal.files import shown_name
    from healthguard.terminal.printing import print_verdicts
    from healthguard.tools import check as snapshot

    if node is not None and (error := node_name_error(node)):
        raise UserError(f"--node {error}")
    rules, settings = inputs.chosen_policy(policy, config)
    if files:
        metrics = inputs.extra_metrics(settings)
        reports = [
            report
            for name in files
            for report in parse_saved(inputs.read_saved(name), snapshot.UNNAMED, shown_name(name), metrics)
        ]
        nodes = snapshot.check(snapshot.name_nodes(reports, node), rules, time.time())
    else:
        nodes = _this_machine(node or default_node(), rules)
    if as_json:
        print_json({"nodes": nodes})
    else:
        print_verdicts(nodes)
    raise typer.Exit(snapshot.exit_code(nodes))


def _this_machine(node: str, rules: "Policy") -> "list[NodeStatus]":
    """Without GPUs to read there is no clean bill of health, though the log may show why they are gone."""
    from healthguard.agent.snapshot import GPUS_NOTE, LOG_NOTE, local_reports
    from healthguard.tools import check as snapshot

    reports = local_reports(node)
    nodes = snapshot.check(reports, rules, time.time())
    notes = reports[0].notes
    if GPUS_NOTE in notes and snapshot.exit_code(nodes) not in (1, 2):
        hung = reports[0].signals.get("driver_hung")
        what = "the GPU driver does not answer" if hung else "this machine has no GPU that can be read"
        raise UserError(f"{what}: {notes[GPUS_NOTE]}\nTo judge saved logs or tool output, name the files.")
    if LOG_NOTE in notes:
        print(f"Xids are not judged: {notes[LOG_NOTE]}", file=sys.stderr)
    return nodes
