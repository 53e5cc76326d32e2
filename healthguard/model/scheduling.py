"""What passes between the planner and a scheduler: views come in, intents go out, marks stay on the node."""

import shlex
from enum import StrEnum

from msgspec import Struct

from healthguard.model.findings import Action, GpuIdentity, Severity, State
from healthguard.model.signals import Scope

MARK_VERSION = 1


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a type of scheduler can do. The core asks this, and never looks at a scheduler's name."""

    reboots_nodes: bool = False
    """It reboots a node when asked, so the repair step `reboot` needs no agent."""
    runs_inside_others: bool = False
    """Its node daemon can be a pod of another scheduler, so its jobs are evicted first."""
    has_drain_reasons: bool = False
    """Each drain carries a reason, so `adopt` can take over another tool's drains."""
    has_job_hooks: bool = False
    """It runs our prolog and epilog, with which a node can drain itself."""
    has_service_accounts: bool = False
    """It issues the ServiceAccount tokens of agents' pods. Such a token has the scheduler's exact node name."""


class Wording(Struct, frozen=True, kw_only=True):
    """A scheduler's own words, which `explain` and `doctor` show to people. The defaults fit any scheduler."""

    stopped: str = "taken out"
    """What a node that takes no new work is called, as in "cordoned by healthguard"."""
    tainted: str = "taken out"
    """The same, for a node that is out although its view says that nobody has stopped it."""
    resume_command: tuple[str, ...] = ()
    """How a person returns a stopped node to service. `{node}` stands for the node's name. It is never run."""
    gpu_sharing: str = ""
    """The name of the feature, if there is one, by which the scheduler offers each GPU several times."""

    def resume(self, node: str) -> str | None:
        """The resume command for one node, quoted for a shell."""
        return shlex.join(word.replace("{node}", node) for word in self.resume_command) or None


class MarkedFinding(Struct, frozen=True, omit_defaults=True):
    rule: str
    scope: Scope
    subject: str
    severity: Severity
    action: Action
    opened: float
    boot_id: str | None = None
    pci: str | None = None
    incident: str | None = None
    repaired: bool = False


class Mark(Struct, frozen=True):
    """Why a node is marked: enough to rebuild its findings after a lost database.

    A scheduler stores it on the node beside its own record of what it changed there.
    """

    version: int
    cluster: str
    findings: tuple[MarkedFinding, ...]
    boots: dict[str, str] = {}
    """The boot id that each source showed."""


class Owner(StrEnum):
    """Whose cordon or drain is on a node."""

    NOBODY = "nobody"
    US = "us"
    OTHERS = "others"


class NodeView(Struct, frozen=True, kw_only=True):
    """A node as one scheduler shows it. It holds nothing that changes with a heartbeat."""

    name: str
    uid: str | None = None
    """Changes when the node is deleted and created again."""
    boot_id: str | None = None
    booted_at: float | None = None
    """For a scheduler that gives a boot's time rather than its id. It may jitter by a few seconds."""
    gpus: int | None = None
    """None: no sign of GPUs. 0: a GPU node that offers none just now."""
    labels: dict[str, str] = {}
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    """Its leaf switches, where the scheduler knows the network."""
    powered_down: bool = False
    maintenance: str | None = None
    """Planned work that the scheduler itself tells of, such as a driver upgrade, in words."""
    action: Action = Action.NONE
    """What our own marks amount to now: `none`, `avoid`, `taint` or `cordon`."""
    stopped_by: Owner = Owner.NOBODY
    reason: str | None = None
    """The reason on the node, ours or not."""
    mark: Mark | None = None
    unreadable: bool = False
    """The node bears something of ours, and no mark that this version can read explains it."""
    drift: str = ""
    """A digest of all else that `apply` maintains, so that a change to any of it makes a different view.

    Empty when there is nothing left for an intent of `none` on a healthy node to clean up.
    """

    @property
    def marked(self) -> bool:
        return self.mark is not None or self.unreadable or self.action is not Action.NONE


class Intent(Struct, frozen=True, kw_only=True):
    """What a node should look like. With the action `none`, it should bear nothing that affects scheduling."""

    node: str
    """As the scheduler spells it."""
    action: Action
    reason: str = ""
    """One line for people, without our prefix. Empty when the node has no finding above `info`."""
    rule: str = ""
    """The rule behind the reason."""
    mark: Mark | None = None
    """Set unless the action is `none`."""
    state: State = State.HEALTHY
    """`healthy`, `degraded` or `unhealthy`."""
    devices: tuple[GpuIdentity, ...] = ()
    """With `taint`: only these GPUs need be out. A scheduler that cannot do that takes the node out."""
    adopt: str | None = None
    """A person asks that someone else's drain becomes ours, if its reason starts with this."""
    standing: bool = False
    """Our cordon or drain has been read back. If it is found gone, a person took it away: write nothing."""
    fence: bool = False
    """A former leader's write to the node may still be on its way. A scheduler that can, makes it fail."""
