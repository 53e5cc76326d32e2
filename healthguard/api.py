"""Everything that a plug-in may import from healthguard. docs/plugins.md shows how to write one.

The names in `__all__` stay compatible from release to release. The modules that define them are internal.
"""

from healthguard.adapters.http import HttpClient, HttpError, HttpReply
from healthguard.adapters.notifiers.base import Notifier, NotifierSettings, Refused, Retry
from healthguard.adapters.schedulers.base import (
    JobObserver,
    JobSource,
    MarkCleaner,
    MarkedNode,
    Observer,
    Rebooter,
    Scheduler,
    Waker,
)
from healthguard.adapters.schedulers.settings import SchedulerSettings
from healthguard.adapters.sources.base import Sink, Source, SourceSettings
from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.checkup import DoctorProblem, Level, Needs
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.errors import UserError
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.messages import Message
from healthguard.model.report import Event, Gpu, Job, Port, Report
from healthguard.model.scheduling import Capabilities, Intent, Mark, NodeView, Owner, Wording
from healthguard.yamlconf.fields import Duration, RelativePath

__all__ = [
    "Action",
    "Allocation",
    "Capabilities",
    "DoctorProblem",
    "DrainRequest",
    "DrainStatus",
    "Duration",
    "Event",
    "Finding",
    "Gpu",
    "HttpClient",
    "HttpError",
    "HttpReply",
    "Intent",
    "Job",
    "JobObserver",
    "JobSource",
    "Level",
    "Mark",
    "MarkCleaner",
    "MarkedNode",
    "Message",
    "Needs",
    "NodeView",
    "Notifier",
    "NotifierSettings",
    "Observer",
    "Owner",
    "PendingJob",
    "Port",
    "Rebooter",
    "Refused",
    "RelativePath",
    "Report",
    "Retry",
    "Scheduler",
    "SchedulerSettings",
    "Severity",
    "Sink",
    "Source",
    "SourceSettings",
    "UserError",
    "Waker",
    "Wording",
]
