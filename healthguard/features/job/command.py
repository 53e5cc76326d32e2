"""`healthguard job`."""

from typing import Annotated

import typer

from healthguard.terminal.options import Everything, Json, Remote, print_json, remote_options


@remote_options
def job(
    job_id: Annotated[str, typer.Argument(metavar="ID", help="A job's id or name, or the name of one of its pods.")],
    *,
    remote: Remote,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Show a job's nodes, GPUs and ports, and name the slowest or erring one."""
    from healthguard.features.job.schema import JobView
    from healthguard.features.job.text import print_job
    from healthguard.terminal.client import ask_for, path_segment

    found, body = ask_for(JobView, remote, f"/v1/jobs/{path_segment(job_id, 'job')}")
    if as_json:
        print_json(body)
    else:
        print_job(found, everything)
