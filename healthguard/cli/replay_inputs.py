"""Turns the flags of `policy replay` into a history to read and the options to replay it with."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import ValidationError

from healthguard.cli import inputs
from healthguard.core.options import CoreOptions, Quota
from healthguard.features.recording.reader import read_recording
from healthguard.features.recording.schema import RecordingEntry
from healthguard.model.durations import parse_duration
from healthguard.model.errors import UserError
from healthguard.model.frames import Moment
from healthguard.model.routes import Hours
from healthguard.model.text import utc
from healthguard.policy.rules import Policy
from healthguard.terminal.files import shown_name
from healthguard.tools.replay import in_order
from healthguard.tools.replay.coverage import wanted_signals
from healthguard.yamlconf.hours import HoursSection

if TYPE_CHECKING:
    from healthguard.adapters.sources.prometheus import PrometheusSettings
    from healthguard.config.settings import Config

REPAIR_AFTER = 86400.0
"""The default of `--repair-after` for a Prometheus's history, which may not show reboots."""
STEPS_TO_STALE = 3
_FLAGS = ("--prometheus", "--from", "--to", "--step", "--selector", "--token-file", "--header", "--ca-file")
_FLAG_FOR = {
    "url": "--prometheus",
    "selector": "--selector",
    "token_file": "--token-file",
    "headers": "--header",
    "ca_file": "--ca-file",
}
"""The option that sets each of a source's keys."""


class PrometheusFlags(NamedTuple):
    """The flags that are about Prometheus."""

    url: str | None
    start: str | None
    end: str | None
    step: str | None
    selector: list[str] | None
    token_file: Path | None
    headers: list[str] | None
    ca_file: Path | None

    @property
    def given(self) -> str | None:
        return next((flag for flag, value in zip(_FLAGS, self, strict=True) if value not in (None, [])), None)


def recorded(file: str) -> Iterator[RecordingEntry]:
    return in_order(read_recording(file), shown_name(file))


@dataclass(frozen=True)
class PrometheusHistory:
    settings: "PrometheusSettings"
    start: float
    end: float
    step: float
    extra: Mapping[str, str]

    @classmethod
    def of(cls, flags: PrometheusFlags, config: "Config | None", zone: tzinfo) -> Self:
        settings, now = _source(flags, config), time.time()
        step = _duration("--step", flags.step or "1m")
        if step < 1:
            raise UserError("--step: it must be at least 1s")
        start = moment_of("--from", flags.start or "7d", now, zone)
        end = min(now, moment_of("--to", flags.end or "now", now, zone))
        # Samples at whole multiples of the interval need one step of the core each. Others would need two.
        first = math.ceil(start / step) * step
        if first >= end:
            raise UserError(f"--from ({utc(start)} UTC) must be at least one step before --to ({utc(end)} UTC)")
        return cls(settings, first, end, step, inputs.extra_metrics(config))

    def read(
        self,
        policies: Sequence[Policy],
        stale_after: float,
        progress: Callable[[float], None],
        warn: Callable[[str], None],
    ) -> Iterator[Moment]:
        from healthguard.adapters.sources.history import read_history

        wanted, span = wanted_signals(*policies), (self.start, self.end, self.step)
        try:
            yield from read_history(
                self.settings, wanted, *span, progress, warn, extra=self.extra, stale_after=stale_after
            )
        except UserError as error:
            raise UserError(re.sub(r"`(\w+)`", lambda key: _FLAG_FOR.get(key[1], key[0]), str(error))) from None


def _source(flags: PrometheusFlags, config: "Config | None") -> "PrometheusSettings":
    from healthguard.adapters.sources.prometheus import PrometheusSettings

    known = PrometheusSettings.among(config.file.sources if config else ())
    if flags.url is None:
        same = [one for one in known if one.exporters]
        if len(same) != 1:
            message = "the configuration has several" if same else "or a --config with a prometheus source"
            raise UserError(f"{flags.given} needs a Prometheus: give --prometheus URL ({message})")
    else:
        same = [one for one in known if one.url.rstrip("/") == flags.url.rstrip("/")]
        same.sort(key=lambda one: not one.exporters)
    given: dict[str, Any] = {"type": "prometheus"}
    if same or len(known) == 1:
        source = (same or known)[0]
        # Credentials go only to the server that they were written for.
        withheld = set() if same else {"token_file", "headers", "ca_file"}
        given = {key: getattr(source, key) for key in source.model_fields_set - withheld - {"timeout", "interval"}}
        given |= {"timeout": f"{source.timeout}s", "delay": f"{source.delay}s"}
    given["selector"] = given.get("selector", {}) | _pairs("--selector", flags.selector, "=", "LABEL=VALUE")
    given["headers"] = given.get("headers", {}) | _pairs("--header", flags.headers, ":=", "'NAME: VALUE'")
    chosen = {"url": flags.url, "token_file": flags.token_file, "ca_file": flags.ca_file}
    try:
        return PrometheusSettings.model_validate(given | {k: v for k, v in chosen.items() if v is not None})
    except ValidationError as error:
        raise _user_error(error, _FLAG_FOR) from None


def _pairs(flag: str, texts: list[str] | None, signs: str, form: str) -> dict[str, str]:
    """The error does not repeat the text, which may hold a secret."""
    pairs = {}
    for text in texts or ():
        found = re.fullmatch(rf"\s*([\w.-]+)\s*[{signs}](?!~)\s*(\"?)(.*?)\2\s*", text, re.DOTALL)
        if not found:
            raise UserError(f"{flag}: write {form}")
        pairs[found[1]] = found[3]
    return pairs


def _user_error(error: ValidationError, flags: Mapping[str, str]) -> UserError:
    first = error.errors()[0]
    key = str(first["loc"][0]) if first["loc"] else ""
    message = first["msg"].removeprefix("Value error, ")
    return UserError(f"{flags.get(key, '--' + key.replace('_', '-'))}: {message}")


def _duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UserError(f"{flag}: {error}") from None


def moment_of(flag: str, text: str, now: float, zone: tzinfo) -> float:
    """A time ago, a date, or seconds since the epoch."""
    text = text.strip()
    try:
        if text.lower() == "now":
            return now
        if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
            return float(text)
        if re.match(r"\d{4}-\d", text):
            date = datetime.fromisoformat(text.upper())
            found = date.replace(tzinfo=date.tzinfo or zone).timestamp()
        else:
            found = now - parse_duration(text.removeprefix("now").removeprefix("-"))
    except (ValueError, OverflowError):
        forms = "a time ago, such as 30d, or a date, such as 2026-03-01 or 2026-03-01T14:00"
        raise UserError(f"{flag}: '{text}' is not {forms}") from None
    if not 0 <= found < 1e11:
        raise UserError(f"{flag}: '{text}' is {'before 1970' if found < 0 else 'in the future'}")
    return found


def night_hours(night: str, zone: str) -> Hours:
    found = re.fullmatch(r"(\d+)(:\d+)?-(\d+)(:\d+)?", night.replace(" ", ""))
    if not found:
        raise UserError(f"--night: '{night}' is not a span of hours, such as 22:00-07:00")
    start, end = found[1] + (found[2] or ":00"), found[3] + (found[4] or ":00")
    try:
        return HoursSection.model_validate({"time_zone": zone, "from": start, "to": end}).compile()
    except ValidationError as error:
        raise _user_error(error, dict.fromkeys(("from", "to", ""), "--night")) from None


def repair_wait(text: str | None, history: PrometheusHistory | None) -> float | None:
    if text is None:
        return REPAIR_AFTER if history else None
    if text.strip().lower() == "never":
        return None
    if (seconds := _duration("--repair-after", text)) < 1:
        raise UserError("--repair-after: it must be at least 1s, or 'never'")
    return seconds


def options_for(config: "Config | None", history: PrometheusHistory | None, max_out: str | None) -> CoreOptions:
    options = config.options() if config else CoreOptions()
    if history:
        stale_after = max(options.timing.stale_after, STEPS_TO_STALE * history.step)
        options = replace(options, timing=options.timing._replace(interval=history.step, stale_after=stale_after))
    try:
        quota = options.planner.max_out if max_out is None else Quota.parse(max_out)
    except ValueError as error:
        raise UserError(f"--max-out: {error}") from None
    return replace(options, planner=replace(options.planner, max_out=quota))
