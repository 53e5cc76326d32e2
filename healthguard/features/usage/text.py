"""The teams' usage as a table, and as CSV."""

from msgspec.structs import astuple

from healthguard.features.usage.schema import TeamUsage, Usage
from healthguard.model.text import format_duration, format_tenths, utc
from healthguard.terminal.printing import print_csv, print_table

NO_TEAM = "(no team)"


def print_usage_csv(answer: Usage) -> None:
    period = {"from": utc(answer.start), "to": utc(answer.end), "covered_seconds": answer.covered_seconds}
    print_csv([*TeamUsage.__struct_fields__, *period], ([*astuple(team), *period.values()] for team in answer.teams))


def _number(value: float | None) -> str:
    return "-" if value is None else format_tenths(value)


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def print_usage(answer: Usage) -> None:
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
