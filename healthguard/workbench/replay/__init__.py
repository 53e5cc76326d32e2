"""What a policy would have done: the real engine, planner and incidents over a history, on its clock."""

from healthguard.workbench.replay.result import Result, Spell, Totals
from healthguard.workbench.replay.run import Replay, in_order, play, replay
from healthguard.workbench.replay.terms import ReplayTerms

__all__ = ["Replay", "ReplayTerms", "Result", "Spell", "Totals", "in_order", "play", "replay"]
