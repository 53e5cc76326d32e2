"""A frame holds many subjects' values at one moment, as columns. So a history needs no report for each sample.

A history is a stream of reports and frames in time order. A report says which devices a node has. One comes when a node
is first seen, and whenever its GPUs, ports, boot, versions, jobs or Xid gauge change. A frame gives new values, and
says that the last reports of the nodes that have values in it are still true.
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
    """Which subjects a frame has values for. Frames share one index where they can, so it is resolved only once."""

    scope: Scope
    source: str
    """The `source` of the reports that introduced its subjects."""
    subjects: Sequence[tuple[str, int]]
    """Each is a node's name, and a position in the `gpus` or `ports` of its last report from `source`.

    For the node scope, the position is 0.
    """


@dataclass(frozen=True, eq=False)
class Frame:
    time: float
    index: FrameIndex
    names: Sequence[str]
    values: "NDArray[np.float64]"
    """A line for each name and a column for each subject. NaN where there is no new sample."""


Moment = Report | Frame
