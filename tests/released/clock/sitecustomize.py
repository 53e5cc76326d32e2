"""Sets the clock of each Python process that has this folder on its PYTHONPATH.

CLOCK_OFFSET is added to the time of day, in seconds. With CLOCK_JUMP, each SIGUSR1 lets that many seconds pass at once.
"""

import os
import signal
import time

_time, _monotonic = time.time, time.monotonic
_offset, _jumps = float(os.environ["CLOCK_OFFSET"]), []

time.time = lambda: _time() + _offset + sum(_jumps)
if "CLOCK_JUMP" in os.environ:
    time.monotonic = lambda: _monotonic() + sum(_jumps)
    signal.signal(signal.SIGUSR1, lambda *_: _jumps.append(float(os.environ["CLOCK_JUMP"])))
