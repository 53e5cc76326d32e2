"""The base class of every entry under `schedulers` in the configuration."""

from abc import abstractmethod
from typing import ClassVar

from healthguard.adapters.schedulers.base import MarkCleaner, Scheduler
from healthguard.model.checkup import DoctorProblem, Needs
from healthguard.model.scheduling import Capabilities, Wording
from healthguard.plugins import PluginSettings
from healthguard.yamlconf.selectors import SelectorSection


class SchedulerSettings(PluginSettings):
    """Declares one type of scheduler: its keys, what it can do, its words, and how to reach it.

    Code outside a scheduler's folder knows the scheduler only through this class. A subclass must implement `build`.
    It should import its client library inside its methods, because every command that reads the configuration imports
    the subclass.
    """

    GROUP = "healthguard.schedulers"
    capabilities: ClassVar[Capabilities] = Capabilities()
    wording: ClassVar[Wording] = Wording()

    match: SelectorSection | None = None
    """The nodes to manage. By default, those that have GPUs."""

    @abstractmethod
    def build(self, interval: float) -> Scheduler:
        """Makes the scheduler, without connecting to it. It may block, and it raises UserError for bad settings.

        `interval` is how often to poll, and the longest pause between attempts after a failure.
        """

    async def probe(self, name: str, needs: Needs) -> list[DoctorProblem]:
        """Tells `doctor` what would keep the scheduler from doing what `needs` asks. It changes nothing.

        `name` is the scheduler's name in messages. Raises UserError if the scheduler cannot be asked.
        """
        from healthguard.adapters.schedulers import generic

        return await generic.probe(self.build, name, needs)

    def cleaner(self) -> MarkCleaner:
        """Makes what `uninstall` lifts our marks with. Raises UserError."""
        from healthguard.adapters.schedulers import generic

        return generic.GenericMarkCleaner(self.build(generic.INTERVAL))
