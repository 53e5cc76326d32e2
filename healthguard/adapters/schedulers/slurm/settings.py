"""The `slurm` entry under `schedulers` in the configuration."""

import importlib.util
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from healthguard.adapters.http import is_http_url
from healthguard.adapters.schedulers.base import MarkCleaner, Scheduler
from healthguard.adapters.schedulers.settings import SchedulerSettings
from healthguard.model.checkup import DoctorProblem, Needs
from healthguard.model.errors import UserError
from healthguard.model.scheduling import Capabilities, Wording
from healthguard.yamlconf.fields import Duration, OneOrMany, RelativePath

if TYPE_CHECKING:
    from healthguard.adapters.schedulers.slurm.nodes import Transport
    from healthguard.adapters.schedulers.slurm.requeue import EvictionOptions

SIGNAL_GRACE = 120.0


class SlurmSettings(SchedulerSettings):
    """A Slurm cluster."""

    capabilities = Capabilities(
        reboots_nodes=True,
        wakes_nodes=True,
        runs_inside_others=True,
        has_drain_reasons=True,
        can_lose_marks=True,
        has_job_hooks=True,
    )
    wording = Wording(
        stopped="drained", tainted="tainted", resume_command=("scontrol", "update", "nodename={node}", "state=resume")
    )

    type: Literal["slurm"]
    via: Literal["auto", "pyslurm", "scontrol", "rest"] = "auto"
    """How to reach slurmctld. `auto` takes pyslurm if it imports and matches the cluster, and otherwise scontrol."""
    url: str | None = None
    """slurmrestd's address, for `via: rest`."""
    token_file: RelativePath | None = None
    """Holds the JWT for slurmrestd, and is read for each request. Without it, SLURM_JWT does."""
    user: str | None = Field(default=None, pattern=r"^[!-~]+$")
    """The Slurm user to act as through slurmrestd. Without it, the token's own."""
    ca_file: RelativePath | None = None
    """The certificates to trust for slurmrestd, in place of the system's."""
    scontrol: str = "scontrol"
    """The program: a path, or a name to look for on PATH."""
    conf: RelativePath | None = None
    """slurm.conf. Without it, SLURM_CONF or Slurm's own default holds."""
    timeout: Duration = Field(default=30.0, gt=0)
    """How long one call may take."""
    checkpoint_signal: Literal["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG"] | None = None
    """Sent to a job's batch script and steps when its eviction starts."""
    grace: Duration | None = None
    """How long an evicted job may go on before it is requeued: two minutes with a signal, and no time without."""
    cannot_requeue: Literal["wait", "cancel"] = "wait"
    """What an eviction does with a job that is interactive or marked --no-requeue."""
    gres_conf: RelativePath | None = None
    """gres.conf, which tells a GPU's index. Without it, the file beside slurm.conf."""
    team: Literal["account", "wckey", "partition", "qos", "user"] = "account"
    """What names a job's team."""
    standby_qos: OneOrMany[str] = ("standby",)
    """Jobs with one of these QOS are idle on purpose."""

    @field_validator("checkpoint_signal", mode="before")
    @classmethod
    def _without_sig_prefix(cls, name: object) -> object:
        return name.upper().removeprefix("SIG") if isinstance(name, str) else name

    @field_validator("scontrol")
    @classmethod
    def _relative_to_file(cls, program: str, info: ValidationInfo) -> str:
        folder: Path = (info.context or {}).get("folder", Path())
        return str(folder.absolute() / Path(program).expanduser()) if "/" in program else program

    @field_validator("url")
    @classmethod
    def _bare_address(cls, url: str | None) -> str | None:
        if url is not None and (not is_http_url(url) or set(url) & set("@?#")):
            raise ValueError("write it as http://HOST:PORT or https://HOST:PORT, with no password and no query")
        return url

    @model_validator(mode="after")
    def _keys_fit_via(self) -> Self:
        if self.via == "rest" and self.url is None:
            raise ValueError("'via: rest' needs 'url', the address of slurmrestd")
        given = [key for key in ("url", "token_file", "user", "ca_file") if getattr(self, key) is not None]
        if self.via != "rest" and given:
            raise ValueError(f"'{given[0]}' needs 'via: rest'")
        return self

    def eviction(self) -> "EvictionOptions":
        """Raises UserError."""
        from healthguard.adapters.schedulers.slurm.requeue import EvictionOptions

        if self.gres_conf is not None and not self.gres_conf.is_file():
            raise UserError(f"slurm: 'gres_conf' names {self.gres_conf}, which is not a file")
        conf = self.conf or Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
        usual = SIGNAL_GRACE if self.checkpoint_signal else 0.0
        return EvictionOptions(
            self.checkpoint_signal,
            usual if self.grace is None else self.grace,
            self.cannot_requeue == "cancel",
            self.gres_conf or conf.parent / "gres.conf",
        )

    def build(self, interval: float) -> Scheduler:
        from healthguard.adapters.schedulers.slurm.job_poller import JobOptions
        from healthguard.adapters.schedulers.slurm.scheduler import SlurmScheduler
        from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
        from healthguard.adapters.schedulers.slurm.topology import Topology

        eviction, program = self.eviction(), shutil.which(self.scontrol)
        jobs = JobOptions(self.team, frozenset(self.standby_qos), eviction.gres_conf)
        topology = Topology(Scontrol(program, self.conf, self.timeout).topology if program else None)
        return SlurmScheduler(self.transport(), interval, eviction, jobs, topology)

    async def probe(self, name: str, needs: Needs) -> list[DoctorProblem]:
        from healthguard.adapters.schedulers.slurm.probe import probe

        return await probe(name, self, needs)

    def cleaner(self) -> MarkCleaner:
        from healthguard.adapters.schedulers.slurm.cleaner import SlurmMarkCleaner

        return SlurmMarkCleaner(self.transport())

    def transport(self) -> "Transport":
        """Chooses the transport by `via`. It connects to nothing. Raises UserError."""
        import structlog

        from healthguard.adapters.schedulers.slurm.pyslurm import Pyslurm, PyslurmWorkers
        from healthguard.adapters.schedulers.slurm.scontrol import Scontrol

        if self.conf is not None and not self.conf.is_file():
            raise UserError(f"slurm: 'conf' names {self.conf}, which is not a file")
        program = shutil.which(self.scontrol)
        if self.url is not None and (program or "scontrol" not in self.model_fields_set):
            from healthguard.adapters.schedulers.slurm.rest import Slurmrestd

            if self.token_file is None and not os.environ.get("SLURM_JWT"):
                raise UserError("slurm: 'via: rest' needs a token; set 'token_file', or SLURM_JWT in the environment")
            helper = Scontrol(program, self.conf, self.timeout) if program else None
            return Slurmrestd(self.url, self.token_file, self.user, self.ca_file, self.timeout, helper)
        if program is None:
            raise UserError(
                f"slurm: cannot find the program '{self.scontrol}'; "
                "install Slurm's client commands, or set 'scontrol' to its path"
            )
        scontrol = Scontrol(program, self.conf, self.timeout)
        if self.via != "scontrol" and importlib.util.find_spec("pyslurm"):
            return Pyslurm(PyslurmWorkers(program, self.conf, self.timeout), scontrol, optional=self.via == "auto")
        if self.via == "pyslurm":
            raise UserError("slurm: 'via: pyslurm' needs pyslurm; install the release that matches your Slurm")
        fields = {"cause": "pyslurm is not installed"} if self.via == "auto" else {}
        structlog.get_logger(scheduler="slurm").info("reaching Slurm", via="scontrol", **fields)
        return scontrol
