"""What a policy would have done: the real engine, planner and incidents over a history, on its clock."""

from healthguard.tools.replay.options import ReplayOptions
from healthguard.tools.replay.result import Result, Spell, Totals
from healthguard.tools.replay.run import Replay, in_order, play, replay

__all__ = ["Replay", "ReplayOptions", "Result", "Spell", "Totals", "in_order", "play", "replay"]
