"""The only file in this folder that imports from healthguard. When a class moves or is renamed, change it here.

Never change the keys on the left, nor a fixture.
"""

from healthguard.accounting.buckets import Bucket
from healthguard.accounting.capacity import Shortage
from healthguard.agent.config import AgentFile
from healthguard.agent.gate.judge import Memory
from healthguard.agent.spool import _Saved
from healthguard.agent.task_book import Begun
from healthguard.config.settings import ConfigFile
from healthguard.core.endings import Ending
from healthguard.core.resumption import Pulse
from healthguard.engine.blame import _StoredSpread
from healthguard.engine.subjects import NodeRecord
from healthguard.engine.waits import Doubts, Wait
from healthguard.incidents.incident import Incident
from healthguard.model.findings import Finding
from healthguard.model.journeys import Journey
from healthguard.model.messages import Delivery, Message
from healthguard.model.operating import Attempt, Entry, Spell
from healthguard.model.recording import Note as RecordedLine
from healthguard.model.report import Report
from healthguard.notifiers.tickets import _Record
from healthguard.planner.placement import Placement
from healthguard.schedulers.kubernetes.nodes import Record
from healthguard.schedulers.slurm.notes import Note

STORED_TYPES = {
    # The table `records`, by kind. `states.document_name` tells a kind's documents apart.
    "node": NodeRecord,
    "placement": Placement,
    "incident": Incident,
    "journey": Journey,
    "drill": Delivery,
    "ending": Ending,
    "operation": Entry,
    "operation/pause": Spell,
    "usage/bucket": Bucket,
    "usage/quota": Shortage,
    "usage/sampled": float,
    "access": list[Attempt],
    "access/revoked": str,
    "timer/spread": _StoredSpread,
    "timer/for": Wait,
    "timer/doubts": Doubts,
    "timer/pulse": Pulse,
    # The other tables.
    "findings": Finding,
    "outbox": Message,
    "tickets": _Record,
    # Outside the database.
    "kubernetes mark": Record,
    "slurm mark": Note,
    "agent spool": _Saved,
    "agent tasks": list[Begun],
    "agent directive": Memory,
    "report": Report,
    "recorded line": RecordedLine,
}

SETTINGS_MODELS = {"controller": ConfigFile, "agent": AgentFile}
"""Only `make.py` uses these, to list the keys."""
