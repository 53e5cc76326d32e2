"""Each team's usage over a period."""

from healthguard.features.usage.accountant import Accountant
from healthguard.features.usage.buckets import HOUR, Measure, zeros
from healthguard.features.usage.schema import TeamUsage, Usage
from healthguard.model.errors import UserError

MAX_JOBS = 100


def team_usage(accountant: Accountant, start: float, end: float, now: float, team: str | None = None) -> Usage:
    """Raises UserError."""
    if start >= min(end, now):
        raise UserError("'from' must be in the past, and before 'to'")
    start, end, covered, sums = accountant.buckets.total(start, end)
    names = {*sums, *accountant.options.owned, *accountant.pending, *accountant.gpus[Measure.ALLOCATED]}
    chosen = sorted(names if team is None else names & {team}, key=lambda name: (not name, name))
    jobs = sorted((job for job in accountant.jobs if team in (None, job.team)), key=lambda job: (-job.gpus, job.id))
    teams = [_row(accountant, name, sums.get(name, zeros()), covered) for name in chosen]
    return Usage(start=start, end=min(end, now), covered_seconds=round(covered, 3), teams=teams, jobs=jobs[:MAX_JOBS])


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _row(accountant: Accountant, team: str, sums: list[float], covered: float) -> TeamUsage:
    hours = [round(seconds / HOUR, 4) for seconds in sums]
    return TeamUsage(
        team=team or None,
        owned=accountant.options.owned.get(team),
        allocated=_ratio(sums[Measure.ALLOCATED], covered) or 0.0,
        effective=_ratio(sums[Measure.EFFECTIVE], covered) if sums[Measure.MEASURED] else None,
        measured=_ratio(sums[Measure.MEASURED], sums[Measure.ALLOCATED]),
        allocated_gpu_hours=hours[Measure.ALLOCATED],
        effective_gpu_hours=hours[Measure.EFFECTIVE] if sums[Measure.MEASURED] else None,
        stranded_gpu_hours=hours[Measure.STRANDED],
        lost_gpu_hours=hours[Measure.LOST],
        mfu=_ratio(sums[Measure.USEFUL], sums[Measure.SIZED]),
        allocated_now=round(accountant.gpus[Measure.ALLOCATED].get(team, 0.0), 4),
        pending=accountant.pending[team],
        at_quota=any(one.team == team for one in accountant.capacity.open.values()),
    )
