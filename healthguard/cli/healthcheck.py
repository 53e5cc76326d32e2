"""`healthguard healthcheck`, the program behind slurm/healthcheck."""

import os
import time
from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Policies


def healthcheck(
    node: Annotated[str, typer.Option(metavar="NAME", help="This node's name in Slurm.")],
    policy: Policies = None,
    max_out: Annotated[str, typer.Option(metavar="N", help="A count of nodes, or a percentage of GPU nodes.")] = "10%",
) -> None:
    """Drain or return this Slurm node on the verdict of `check`."""
    import asyncio

    from healthguard.adapters.formats.sections import Saved
    from healthguard.adapters.schedulers.slurm.nodes import SlurmError
    from healthguard.agent.gate import hooks, standalone
    from healthguard.agent.settings import read_boot_id
    from healthguard.agent.snapshot import local_reports
    from healthguard.cli import inputs
    from healthguard.core.options import Quota
    from healthguard.tools import check as snapshot

    try:
        quota = Quota.parse(max_out)
    except ValueError as error:
        raise UserError(f"--max-out: {error}") from None
    rules, _ = inputs.chosen_policy(policy, None)
    reports = local_reports(node, rules.messages)
    boot_id = read_boot_id()
    for verdict in snapshot.check(Saved(reports), rules, time.time()):
        try:
            done = asyncio.run(standalone.act(hooks.scontrol(os.environ), verdict, rules, boot_id, quota.of))
        except SlurmError as error:
            raise UserError(str(error)) from None
        print(f"{node} is {verdict.state}; {done}")
