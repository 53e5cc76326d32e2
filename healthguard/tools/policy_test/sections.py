"""A `*.test.yaml` file, as it is written. docs/policy-tests.md describes it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from healthguard.catalogue import KINDS, is_message, kind_of
from healthguard.config.sections import MaxOut, Period, SignalSection
from healthguard.model.events import Effect
from healthguard.model.findings import Action, Severity
from healthguard.model.report import normal_pci
from healthguard.tools.policy_test import series
from healthguard.yamlconf.errors import not_one_of
from healthguard.yamlconf.fields import Duration, OneOrMany, Section
from healthguard.yamlconf.selectors import Hostlist, LabelValue

MAX_GPUS = 256


def _series(text: str) -> str:
    series.parse(text)
    return text


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _pci(text: str) -> str:
    if address := normal_pci(text):
        return address
    raise ValueError("this is not a PCI address; write one such as 0000:3b:00")


def indexes(text: str) -> list[int]:
    """`0-3,6` to its numbers. Raises ValueError."""
    parts = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip()) for part in text.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(spans) or sum(map(len, spans)) > MAX_GPUS:
        raise ValueError(f"write an index or a range of up to {MAX_GPUS}, such as 3, 0-7 or 0-2,5")
    return list(dict.fromkeys(index for span in spans for index in span))


def _indexes(text: str) -> str:
    indexes(text)
    return text


_LOOSE = WithJsonSchema({"type": ["string", "number", "boolean"]})
Series = Annotated[str, BeforeValidator(_as_text), AfterValidator(_series), _LOOSE]
Indexes = Annotated[str, BeforeValidator(_as_text), AfterValidator(_indexes), _LOOSE]
Name = Annotated[str, Field(min_length=1, max_length=512), BeforeValidator(_as_text), _LOOSE]
Pci = Annotated[str, AfterValidator(_pci)]
Code = Annotated[int, Field(ge=0, le=2**32)]


class Settings(Section):
    """As in the controller's configuration, whose defaults apply."""

    interval: Period | None = None
    boot_grace: Duration | None = None
    stale_after: Period | None = None
    resolve_after: Duration | None = None
    soak: Duration | None = None
    max_out: Annotated[MaxOut, WithJsonSchema({"type": ["string", "integer"]})] | None = None
    as_replay: bool | None = None
    """Judge as `policy replay` does: no scheduler, the fleet is the nodes seen so far, and a repair needs no soak."""


class GpuSection(Section):
    index: Indexes | None = None
    """One index or a range, such as 0-7. Default: 0, unless `uuid` or `pci` is given."""
    uuid: Name | None = None
    pci: Pci | None = None
    model: Name | None = None
    serial: Name | None = None
    signals: dict[str, Series] = {}
    listed: Series | None = None
    """Where this is 0, the node's reports leave the GPU out."""
    last_xid: Series | None = None
    """An exporter's Xid gauge."""

    @model_validator(mode="after")
    def _one_identity(self) -> Self:
        if (self.uuid or self.pci or self.serial) and len(indexes(self.index or "0")) > 1:
            raise ValueError("several GPUs cannot share a uuid, pci or serial; give each an entry")
        return self


class PortSection(Section):
    name: OneOrMany[Name]
    model: Name | None = None
    link_layer: Literal["infiniband", "ethernet"] | None = None
    signals: dict[str, Series] = {}
    listed: Series | None = None
    """Where this is 0, the node's reports leave the port out."""


class NodeSection(Section):
    """A later entry for the same node, GPU or port changes only what it gives."""

    name: Hostlist = "gpu01"
    """A hostlist, such as gpu[01-08]."""
    labels: dict[str, LabelValue] = {}
    partition: OneOrMany[Name] | None = None
    feature: OneOrMany[Name] | None = None
    capacity: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many whole GPUs its scheduler counts, as with Slurm's Gres. Default: it gives no number."""
    allocatable: Annotated[int, Field(ge=0, le=256)] | None = None
    """How many of its `capacity` Kubernetes takes for healthy."""
    boot_id: Name | None = None
    versions: dict[Name, Name] = {}
    signals: dict[str, Series] = {}
    gpus: list[GpuSection] = []
    ports: list[PortSection] = []
    reporting: Series | None = None
    """Where this is 0, the node sends no report."""
    jobs_known: bool | None = None
    """Whether a GPU that no job holds is free, rather than unknown. Default: true if the test has `jobs`."""


class JobSection(Section):
    """One id may have several entries, for other GPUs or times."""

    id: Name
    team: Name | None = None
    user: Name | None = None
    name: Name | None = None
    standby: bool = False
    workload: Literal["server", "batch"] | None = None
    """Default: what its id and name say."""
    nodes: Hostlist | None = None
    """Default: all."""
    gpus: OneOrMany[Name] | None = None
    """Indexes, ranges, UUIDs or PCI addresses on each of those nodes. Default: all."""
    start: Duration = Field(default=0.0, validation_alias="from")
    until: Duration | None = None
    """From this time on it holds nothing."""
    signals: dict[str, Series] = {}

    @model_validator(mode="after")
    def _runs(self) -> Self:
        if self.until is not None and self.until <= self.start:
            raise ValueError("'until' must be later than 'from'")
        return self


_KINDS = [*KINDS, "reboot", "versions"]
_KIND_SCHEMA = {"anyOf": [{"enum": _KINDS}, {"type": "string", "pattern": r"^(gpu|host)\."}]}


def _event_kind(text: str) -> str:
    if (kind := text.strip().lower()) in _KINDS or is_message(kind):
        return kind
    raise ValueError(not_one_of("kind", text, _KINDS))


class EventSection(Section):
    at: OneOrMany[Duration]
    node: Hostlist | None = None
    """May be left out if the test has one node."""
    gpu: Name | None = None
    """An index, UUID or PCI address. Without it, the event has no address."""
    xid: Code | None = None
    """Short for `kind: xid` and this `code`."""
    log: str | None = None
    """Lines of a kernel log. The events are those that the agent would find in them, and there may be none."""
    kind: Annotated[str, AfterValidator(_event_kind), WithJsonSchema(_KIND_SCHEMA)] | None = None
    code: Code | None = None
    text: str | None = None
    """The log line."""
    count: int = Field(default=1, ge=1, le=2**40)
    boot_id: Name | None = None
    """For `reboot`, the new boot's id. For a fault, the earlier boot that it is from."""
    versions: dict[Name, Name] = {}
    """For `reboot` and `versions`: what the node reports from now on."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.log is not None:
            if self.model_fields_set & {"xid", "kind", "code", "text", "gpu", "versions"}:
                raise ValueError("'log' is the whole event, and goes only with 'at', 'node', 'count' and 'boot_id'")
            return self
        if (self.xid is None) == (self.kind is None) or (self.xid is not None and self.code is not None):
            raise ValueError("an event takes either 'xid', or 'kind' and perhaps 'code', or 'log'")
        if self.kind and kind_of(self.kind).codes and self.code is None:
            raise ValueError(f"an event of the kind {self.kind} needs a 'code'")
        if self.kind and kind_of(self.kind).effect is Effect.GPU_RESET and self.gpu is None:
            raise ValueError("a gpu_reset needs a 'gpu'")
        if self.kind != "reboot" and (self.kind == "versions") != bool(self.versions):
            raise ValueError("'versions' goes with the kinds reboot and versions, and the second needs it")
        return self


class FindingSection(Section):
    """One finding for each node and GPU that it names. Keys that are left out may have any value."""

    rule: Name
    node: Hostlist | None = None
    """For a job's finding, all of its nodes."""
    gpu: Name | None = None
    """An index, a range, a UUID or a PCI address."""
    port: Name | None = None
    job: Name | None = None
    severity: Severity | None = None
    action: Action | None = None
    opened: Duration | None = None
    count: int | None = None
    """Events so far."""
    summary: Name | None = None
    """Text that the summary contains."""
    dry_run: bool | None = None


class NotificationSection(Section):
    severity: Literal["ticket", "page"]
    status: Literal["firing", "resolved"] = "firing"
    rule: Name | None = None
    """The rule of one of its findings."""
    nodes: Hostlist | None = None
    """All of its nodes."""
    summary: Name | None = None
    """Text that the summary contains."""


class Expectation(Section):
    at: Duration
    findings: list[FindingSection] | None = None
    """Every finding that is open then."""
    quiet: OneOrMany[Name] | None = None
    """Rules that have had something to judge, and have opened nothing so far."""
    actions: dict[Hostlist, Action] | None = None
    """Each node's action at that time. Nodes that are left out must have none."""
    notifications: list[NotificationSection] | None = None
    """Every incident raised or resolved since the last expectation that has this key."""

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if self.findings is None and self.quiet is None and self.actions is None and self.notifications is None:
            raise ValueError("this expects nothing; give findings, quiet, actions or notifications ([] for none)")
        return self


class CaseSection(Section):
    name: Name
    step: Period = 60.0
    """The time between two samples of a series."""
    start: float = Field(default=1_800_000_000.0, ge=0, lt=1e11)
    """Time 0, in seconds since the epoch."""
    settings: Settings = Settings()
    rules: OneOrMany[Name] | None = None
    """`findings` is compared for these rules only. All rules still run."""
    nodes: Annotated[list[NodeSection], Field(min_length=1)] = [NodeSection(gpus=[GpuSection()])]
    jobs: list[JobSection] | None = None
    events: list[EventSection] = []
    expect: Annotated[list[Expectation], Field(min_length=1)]


class SuiteSection(Section):
    """Tests of a healthguard policy."""

    version: Literal[1]
    policies: OneOrMany[str] | None = None
    """Files, folders and `builtin`, starting at this file. Default: the policy files beside it."""
    signals: list[SignalSection] = []
    """The site's own signals, as in the configuration."""
    settings: Settings = Settings()
    tests: Annotated[list[CaseSection], Field(min_length=1)]


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **SuiteSection.model_json_schema()}
