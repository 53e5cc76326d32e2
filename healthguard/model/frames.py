"""Many subjects' values at one moment, as columns: how history reaches the engine without a report for each sample.

A history is a stream of reports and frames in time order. A report says who is there: it comes when a node is first
seen, and whenever its GPUs, ports, boot, versions, jobs or Xid gauge change. A frame says that those reports still
stand for the nodes that it has values for, and gives the values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from healthguard.model.report import Report
from healthguard.model.signals import Scope

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class FrameIndex:
    """Whose values a frame holds. Frames share one lineup for as long as they can, so that it is looked up once."""

    scope: Scope
    source: str
    """The `source` of the reports that introduced its subjects."""
    subjects: Sequence[tuple[str, int]]
    """A node's name, and a position in the `gpus` or `ports` of its latest report from `source`; 0 for a node."""


@dataclass(frozen=True, eq=False)
class Frame:
    time: float
    lineup: FrameIndex
    names: Sequence[str]
    values: "NDArray[np.float64]"
    """A line for each name and a column for each subject. NaN where there is no new sample."""


Moment = Report | Frame
