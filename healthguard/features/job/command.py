"""`healthguard job`."""

from typing import Annotated

import typer

from healthguard.terminal.options import (
    DEFAULT_CONTROLLER,
    CaFile,
    ControllerUrl,
    Json,
    TokenFile,
    print_json,
)


def job(
    job_id: Annotated[str, typer.Argument(metavar="ID", help="A job's id or name, or the name of one of its pods.")],
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    everything: Annotated[bool, typer.Option("--all", help="Cut no list short.")] = False,
    as_json: Json = False,
) -> None:
    """Show a job's nodes, GPUs and ports, and name the slowest or erring one."""
    from healthguard.features.job.schema import JobView
    from healthguard.features.job.text import print_job
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(JobView, controller, token_file, ca_file, f"/v1/jobs/{path_segment(job_id, 'job')}")
    if as_json:
        print_json(body)
    else:
        print_job(found, everything)
