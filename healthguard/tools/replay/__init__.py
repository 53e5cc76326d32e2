"""`policy replay`: runs the real core over a history, to show what a policy would have done."""

from healthguard.tools.replay.options import ReplayOptions
from healthguard.tools.replay.result import OutPeriod, ReplayResult
from healthguard.tools.replay.run import in_order, play, replay

__all__ = ["OutPeriod", "ReplayOptions", "ReplayResult", "in_order", "play", "replay"]
