"""`healthguard check`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, OptionalConfig, Policies, print_json

if TYPE_CHECKING:
    from healthguard.model.status import CheckedNode
    from healthguard.policy.rules import Policy


def check(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Logs, tool output, bug reports, exporter URLs; - is stdin."),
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
    from healthguard.agent.settings import default_node, node_name_error
    from healthguard.cli import inputs
    from healthguard.model.text import one_line
    from healthguard.terminal.verdicts import print_verdicts
    from healthguard.tools import check as snapshot

    if node is not None and (error := node_name_error(node)):
        raise UserError(f"--node {error}")
    rules, settings = inputs.chosen_policy(policy, config)
    if files:
        saved = inputs.read_inputs(files, snapshot.UNNAMED, rules, settings, may_split=node is None)
        nodes = snapshot.check(snapshot.name_nodes(saved, node), rules, time.time())
        # The verdict lists these too. A script that keeps the verdict for itself still has the causes in its log.
        for name, problem in saved.unread if as_json or not sys.stdout.isatty() else ():
            if name == snapshot.UNNAMED:
                print(one_line(str(problem), 2000), file=sys.stderr)
    else:
        nodes = _this_machine(node or default_node(), rules)
    if as_json:
        print_json({"nodes": nodes})
    else:
        print_verdicts(nodes, rules.describe)
    raise typer.Exit(snapshot.exit_code(nodes))


def _this_machine(node: str, rules: "Policy") -> "list[CheckedNode]":
    """Without GPUs to read there is no clean bill of health, though the log may show why they are gone."""
    from healthguard.adapters.formats.sections import Saved
    from healthguard.agent.snapshot import GPUS_NOTE, LOG_NOTE, local_reports
    from healthguard.tools import check as snapshot

    reports = local_reports(node, rules.messages)
    nodes = snapshot.check(Saved(reports), rules, time.time())
    nodes[0].not_shown = []  # What a machine does not report, it does not have.
    notes = reports[0].notes
    if GPUS_NOTE in notes and snapshot.exit_code(nodes) not in (1, 2):
        hung = reports[0].signals.get("driver_hung")
        what = "the GPU driver does not answer" if hung else "this machine has no GPU that can be read"
        raise UserError(f"{what}: {notes[GPUS_NOTE]}\nTo judge saved logs or tool output, name the files.")
    if LOG_NOTE in notes:
        print(f"Xids are not judged: {notes[LOG_NOTE]}", file=sys.stderr)
    return nodes
