"""`healthguard policy replay`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from healthguard.model.errors import UserError
from healthguard.terminal.options import Json, OptionalConfig, Policies


def replay(
    file: Annotated[str | None, typer.Argument(help="A recording, or a folder of them; - is stdin.")] = None,
    policy: Policies = None,
    config: OptionalConfig = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Replay this server's exporter history, not a recording.")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="WHEN", help="How long ago, or a date. Default: 7d.")
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="WHEN", help="The same. Default: now.")] = None,
    step: Annotated[str | None, typer.Option(metavar="DURATION", help="Between samples. Default: 1m.")] = None,
    selector: Annotated[
        list[str] | None, typer.Option(metavar="LABEL=VALUE", help="Read only these series. May be repeated.")
    ] = None,
    token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A bearer token for Prometheus.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Sent to Prometheus. May be repeated.")
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificates to trust.")] = None,
    repair_after: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Assume a repair this long after a fault, or 'never'. Default: 24h for Prometheus, else never.",
        ),
    ] = None,
    max_out: Annotated[
        str | None, typer.Option(metavar="N", help="A count or a percentage, in place of limits.max_out.")
    ] = None,
    night: Annotated[str, typer.Option(metavar="HOURS", help="When a page counts as at night.")] = "22:00-07:00",
    time_zone: Annotated[str, typer.Option(metavar="ZONE", help="For --night, and for dates.")] = "UTC",
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD", help="Print what changes from this policy, as Markdown. May be repeated."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report with plots.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a policy would have done over a recording, or over a Prometheus's history."""
    import msgspec

    from healthguard.cli import inputs, replay_inputs, replay_output
    from healthguard.config.policies import load_policy
    from healthguard.terminal.options import print_json
    from healthguard.tools.replay import ReplayOptions, play
    from healthguard.tools.replay.comparison import compare
    from healthguard.tools.replay.coverage import grade_without_xids
    from healthguard.tools.replay.markdown import markdown

    flags = replay_inputs.PrometheusFlags(prometheus, start, end, step, selector, token_file, header, ca_file)
    if file is not None and flags.given:
        raise UserError(f"{flags.given} is for a Prometheus's history; leave it out, or the recording")
    if file is None and not flags.given and sys.stdin.isatty():
        raise UserError("name a recording to replay, - for standard input, or --prometheus URL")
    hours = replay_inputs.night_hours(night, time_zone)
    rules, settings = inputs.chosen_policy(policy, config)
    policies = [rules, load_policy(against, registry=rules.registry)] if against else [rules]
    history = replay_inputs.PrometheusHistory.of(flags, settings, hours.zone) if flags.given else None
    options = replay_inputs.options_for(settings, history, max_out)
    wait = replay_inputs.repair_wait(repair_after, history)
    replay_options = ReplayOptions(wait, hours, history.step if history else None, distributions=html is not None)
    if html:
        replay_output.check_writable(html, [file, config, *(policy or ()), *(against or ())])

    warnings: dict[str, None] = {}
    with replay_output.progress_bar(measured=history is not None) as progress:
        moments = (
            history.read(policies, options.timing.stale_after, progress, warnings.setdefault)
            if history
            else replay_inputs.recorded(file or "-")
        )
        results = play(moments, policies, options, replay_options)
    if history:
        from healthguard.adapters.sources.history import NO_XIDS

        for judged, one in zip(policies, results, strict=True):
            one.assumptions.unknown += list(warnings)[: replay_output.MAX_WARNINGS]
            if NO_XIDS in warnings:
                grade_without_xids(judged, one)

    result = results[0]
    change = compare(results[1], result, policies[1], rules) if against else None
    if as_json:
        print_json(msgspec.to_builtins(result) | {"against": change} if change else result)
    elif change:
        print(markdown(result, change))
    else:
        replay_output.print_replay(result)
    if html:
        replay_output.write_page(html, result, change)
