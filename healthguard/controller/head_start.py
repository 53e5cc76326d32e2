"""How long other work gives way to a decision's orders, in seconds. It would all run on their loop, and ahead of them.

These are fixed times, so a scheduler that hangs delays nothing by more.
"""

BEFORE_TELLING = 0.005
"""The decision's lines in the log, and the replies to those who wait for it to be stored."""
BEFORE_MESSAGES = 0.02
"""The outbox, whose reading and sending take several milliseconds."""
