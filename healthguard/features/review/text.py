"""The review as a table."""

from healthguard.features.review.schema import Review, RuleReview
from healthguard.model.text import format_duration, one_line, plural, utc
from healthguard.terminal.printing import print_table

_HEADINGS = "rule", "fired", "nodes", "open", "overridden", "silenced", "followed", "same gpu", "too soon", "lead"


def _row(one: RuleReview) -> list[object]:
    name = one.rule + (" (dry run)" if one.dry_run else "" if one.in_policy else " (removed)")
    followed = [one.followed, one.followed_on_gpu, one.undecided] if one.fatal < one.fired else ["-"] * 3
    lead = "-" if one.lead_seconds is None else format_duration(round(one.lead_seconds / 60) * 60)
    return [name, one.fired, one.nodes, one.open, one.overridden, one.silenced, *followed, lead]


def print_review(answer: Review) -> None:
    kept = format_duration(answer.keep_history_seconds)
    reach = "holds no finding" if answer.history_from is None else f"reaches back to {utc(answer.history_from)}"
    print(f"From {utc(answer.start)} to {utc(answer.end)} UTC. The history {reach}; cleared findings are kept {kept}.")
    if fired := [one for one in answer.rules if one.fired]:
        print()
        print_table(_HEADINGS, map(_row, fired))
        horizon = format_duration(answer.horizon_seconds)
        print("\nOverridden: a person put the node back with no repair.")
        print(f"Followed: by a fatal fault on the node within {horizon}. Too soon: that time has yet to pass.")
        print("Lead is the median time from the finding to the fault.")
        faults = plural(answer.fatal_faults, "fatal fault")
        print(f"Of {faults}, {answer.warned_of} followed a page, a ticket or an action.")
    if quiet := [one_line(one.rule) for one in answer.rules if not one.fired]:
        print(f"\nNever fired: {', '.join(quiet)}")
