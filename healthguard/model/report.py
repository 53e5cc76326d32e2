"""A report is one node's state at one moment. Agents post reports, and scrapes and saved files are parsed into them.

Unknown keys are ignored when decoding, so that agents and controller can be upgraded in either order.
"""

import re
import zlib
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from healthguard.model.repairs import Offers, TaskOutcome

Signals = dict[str, float | bool | None]
MAX_TEXT = 512
Text = Annotated[str, Meta(max_length=MAX_TEXT)]

_PCI = re.compile(r"(?:pci:)?(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.[0-7])?")


def normal_pci(address: str) -> str | None:
    """Turns any spelling of a PCI address into lower-case domain:bus:device. None if the text is not an address."""
    found = _PCI.fullmatch(address.strip().lower())
    if not found:
        return None
    domain, bus, device = (int(part or "0", 16) for part in found.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}"


class Job(Struct, omit_defaults=True, frozen=True, gc=False):
    id: Text
    team: Text | None = None
    user: Text | None = None
    name: Text | None = None
    pod: Text | None = None
    """`namespace/name` of the pod that holds this GPU, if `id` names the pod's owner."""
    instance: int | None = None
    """The MIG slice that it holds, if it does not hold the whole GPU."""
    standby: bool = False
    """A label or QOS says that it is idle on purpose."""
    started: float | None = None


def storable_text(text: str) -> str:
    """Makes text fit the type `Text`. If it has to be changed, a checksum at the end keeps different texts apart."""
    if len(text) <= MAX_TEXT and text.isascii():
        return text
    valid = text.encode(errors="replace").decode()
    if len(text) <= MAX_TEXT and valid == text:
        return text
    return f"{valid[: MAX_TEXT - 9]}~{zlib.crc32(text.encode(errors='surrogatepass')):08x}"


def storable(job: Job) -> Job:
    """The job, with texts that can be stored and read back.

    msgspec checks a type's limits only when it decodes. So a job from a scheduler or an exporter can break them, and a
    finding that held such a job could not be read again.
    """
    changed = {}
    for name in ("id", "team", "user", "name", "pod"):
        if (text := getattr(job, name)) and (fitted := storable_text(text)) is not text:
            changed[name] = fitted
    return replace(job, **changed) if changed else job


class MigSlice(Struct, omit_defaults=True, frozen=True, gc=False):
    instance: int
    """The GPU instance's id."""
    uuid: Text | None = None
    profile: Text | None = None
    memory_used: float | None = None
    memory_total: float | None = None


class Process(Struct, omit_defaults=True, frozen=True, gc=False):
    pid: int
    name: Text | None = None
    memory_used: float | None = None


class Gpu(Struct, omit_defaults=True, gc=False):
    uuid: Text | None = None
    index: Annotated[int, Meta(ge=0, le=65535)] | None = None
    pci: Text | None = None
    model: Text | None = None
    serial: Text | None = None
    signals: Signals = {}
    jobs: list[Job] | None = None
    """An empty list means that the GPU is free. None means that it is not known."""
    minor: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """The N of /dev/nvidiaN, which need not be the index."""
    vbios: Text | None = None
    mig: list[MigSlice] | None = None
    """None unless MIG is on."""
    processes: list[Process] | None = None
    last_xid: int | None = None
    """An exporter's Xid gauge. It holds the last code, and the core makes an event of each change."""
    xid_counts: dict[int, float] | None = None
    """An exporter's count for each Xid. The core makes events of each increase."""
    nvlink_peers: list[Text] | None = None
    """The PCI addresses at the other end of its NVLinks, or `nvswitch`."""
    nic: Text | None = None
    """The nearest network adapter, such as `mlx5_0`."""

    def __post_init__(self) -> None:
        if not self.uuid and not self.pci and self.index is None:
            raise ValueError("a GPU needs one of `uuid`, `pci` and `index`")


class Port(Struct, omit_defaults=True, gc=False):
    name: Text
    signals: Signals = {}
    model: Text | None = None
    """The adapter's type or board id. Only ports of one model are compared with each other."""
    link_layer: Text | None = None
    """`infiniband` or `ethernet`."""
    firmware: Text | None = None


class Event(Struct, gc=False):
    kind: Text = "xid"
    """The name of one of `healthguard.catalogue.KINDS`. An event of any other kind is only recorded."""
    id: Text | int | None = None
    """Unique within a boot. An event without one is always new."""
    code: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    pci: Text | None = None
    uuid: Text | None = None
    index: Annotated[int, Meta(ge=0, le=65535)] | None = None
    text: str | None = None
    boot_id: Text | None = None
    """Set when the event is from another boot than the report's."""
    count: Annotated[int, Meta(ge=1, le=2**40)] = 1
    """How many such events this one stands for."""
    port: Text | UnsetType = UNSET
    """The port's name, for a kind of event whose device is a port."""


class Report(Struct, omit_defaults=True, gc=False):
    node: Annotated[str, Meta(max_length=253, pattern=r"^[^\s\x00-\x1f\x7f.][^\s\x00-\x1f\x7f]*\Z")]
    boot_id: Text | None = None
    time: float | None = None
    source: Text | None = None
    versions: dict[Text, Text] = {}
    signals: Signals = {}
    ports: list[Port] | None = None
    gpus: list[Gpu] | None = None
    """None means that the report says nothing about the GPUs."""
    events: list[Event] = []
    notes: dict[Text, Text] = {}
    """By the name of a node's signal: text that goes with it, such as a site check's first line of output."""
    uptime: float | None = None
    """Seconds since the node booted."""
    offers: Offers | None = None
    """What the node's agent can run. None means that the report does not say."""
    outcome: TaskOutcome | None = None
    job_signals: dict[Text, Signals] = {}
    """Jobs' own metrics, by a job's id or `namespace/name` of a pod. Only jobs with a GPU on this node count."""
    omits_free: bool = False
    """Whether the source leaves out `jobs` for a free GPU, as exporters do.

    Once such a source has named a job on this node, a GPU without `jobs` counts as free, and not as unknown.
    """
