"""`healthguard usage`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from healthguard.model.durations import format_duration
from healthguard.model.errors import UserError
from healthguard.model.text import csv_cell
from healthguard.terminal.options import DEFAULT_CONTROLLER, CaFile, ControllerUrl, Json, TokenFile, print_json

if TYPE_CHECKING:
    from healthguard.model.usage import Usage

NO_TEAM = "(no team)"


def usage(
    start: Annotated[str, typer.Option("--from", metavar="WHEN", help="How long ago, a date or a time.")] = "7d",
    end: Annotated[str, typer.Option("--to", metavar="WHEN", help="Likewise.")] = "now",
    team: Annotated[str | None, typer.Option("--team", metavar="NAME", help="Only this team.")] = None,
    controller: ControllerUrl = DEFAULT_CONTROLLER,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each team.")] = False,
    as_json: Json = False,
) -> None:
    """Show what each team owns, holds, uses, strands and loses to faults."""
    from urllib.parse import urlencode

    import msgspec

    from healthguard.model.usage import Usage
    from healthguard.terminal.client import ask

    if as_csv and as_json:
        raise UserError("give --csv or --json, not both")
    query = urlencode({"from": start, "to": end} | ({} if team is None else {"team": team}), errors="replace")
    body = ask(controller, token_file, f"/v1/usage?{query}", ca_file=ca_file)
    try:
        answer = msgspec.json.decode(body, type=Usage)
    except msgspec.DecodeError as error:
        raise UserError(f"the answer from {', '.join(controller)} is not a healthguard controller's: {error}") from None
    if as_json:
        print_json(msgspec.Raw(body))
    elif as_csv:
        print_csv(answer)
    else:
        print_usage(answer)


def print_csv(answer: "Usage") -> None:
    import csv

    from msgspec.structs import astuple

    from healthguard.model.text import utc
    from healthguard.model.usage import TeamUsage

    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    print(",".join([*TeamUsage.__struct_fields__, "from", "to", "covered_seconds"]))
    for team in answer.teams:
        writer.writerow(map(csv_cell, [*astuple(team), utc(answer.start), utc(answer.end), answer.covered_seconds]))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}".removesuffix(".0")


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def print_usage(answer: "Usage") -> None:
    from healthguard.model.text import utc
    from healthguard.terminal.printing import print_table

    covered = answer.covered_seconds
    share = _percent(min(1.0, covered / (answer.end - answer.start)))
    print(f"From {utc(answer.start)} to {utc(answer.end)}, of which {format_duration(covered)} ({share}) is covered.")
    if not answer.teams:
        print("No usage is on record.")
        return
    rows = [
        [
            one.team or NO_TEAM,
            *map(_number, (one.owned, one.allocated, one.effective)),
            _percent(one.measured),
            *map(_number, (one.stranded_gpu_hours, one.lost_gpu_hours)),
            _percent(one.mfu),
            f"{one.pending} (at quota)" if one.at_quota else one.pending,
        ]
        for one in answer.teams
    ]
    print()
    print_table(("team", "owned", "allocated", "effective", "measured", "stranded", "lost", "mfu", "pending"), rows)
    print("\nAllocated and effective are average GPUs; measured is the share of the allocation that had sm_active.")
    print("Stranded and lost (to faults) are GPU-hours. Pending is GPUs asked for now.")
    if answer.jobs:
        print()
        jobs = ([job.id, job.team or NO_TEAM, job.gpus, _percent(job.mfu)] for job in answer.jobs)
        print_table(("running job", "team", "gpus", "mfu"), jobs)
