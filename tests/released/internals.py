"""The only file in this folder that imports from healthguard. When a class moves or is renamed, change it here.

Never change the keys on the left, nor a fixture.
"""

from healthguard.adapters.notifiers.tickets import _Record
from healthguard.adapters.schedulers.kubernetes.nodes import MarkRecord
from healthguard.adapters.schedulers.slurm.notes import NodeNote
from healthguard.agent.config import AgentFile
from healthguard.agent.gate.decision import GateState
from healthguard.agent.spool import _Saved
from healthguard.agent.task_log import TaskRecord
from healthguard.config.settings import ConfigFile
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.incidents.incident import Incident
from healthguard.core.planner.node_plan import NodePlan
from healthguard.core.recovery import LastAlive
from healthguard.core.remediation.job_termination import JobTermination
from healthguard.core.rules.distinct import StoredSpread
from healthguard.core.rules.for_state import StoredTimer, UnconfirmedTimers
from healthguard.features.recording.schema import AnyLine as RecordedLine
from healthguard.features.usage.buckets import Bucket
from healthguard.features.usage.capacity import Shortage
from healthguard.model.commands import AuditEntry, Override, RefusedRequest
from healthguard.model.findings import Finding
from healthguard.model.messages import Delivery, Message
from healthguard.model.remediation import Remediation
from healthguard.model.report import Report

STORED_TYPES = {
    # The table `records`, by kind. `states.document_name` tells a kind's documents apart.
    "node": NodeRecord,
    "placement": NodePlan,
    "incident": Incident,
    "journey": Remediation,
    "drill": Delivery,
    "ending": JobTermination,
    "operation": AuditEntry,
    "operation/pause": Override,
    "usage/bucket": Bucket,
    "usage/quota": Shortage,
    "usage/sampled": float,
    "access": list[RefusedRequest],
    "access/revoked": str,
    "timer/spread": StoredSpread,
    "timer/for": StoredTimer,
    "timer/doubts": UnconfirmedTimers,
    "timer/pulse": LastAlive,
    # The other tables.
    "findings": Finding,
    "outbox": Message,
    "tickets": _Record,
    # Outside the database.
    "kubernetes mark": MarkRecord,
    "slurm mark": NodeNote,
    "agent spool": _Saved,
    "agent tasks": list[TaskRecord],
    "agent directive": GateState,
    "report": Report,
    "recorded line": RecordedLine,
}

SETTINGS_MODELS = {"controller": ConfigFile, "agent": AgentFile}
"""Only `make.py` uses these, to list the keys."""
