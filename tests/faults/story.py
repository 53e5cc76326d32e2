"""The faults that a scenario plays around its failure. `make faults` runs more cases, and each for longer."""

import os

EVERYTHING = "FAULT_ROUNDS" in os.environ


def begin(fleet):
    """At the limit, with one node waiting."""
    fleet.guard.start()
    fleet.strike("gpu1", "n1", "n3", "gpu3")
    fleet.check()


def churn(fleet):
    """Places change hands between the schedulers, and each kind of foreign mark is passed."""
    fleet.mend("gpu1", "n3")
    fleet.strike("n2", "gpu2", "gpu4")
    fleet.report()


def end(fleet):
    fleet.check()
    if EVERYTHING:
        fleet.mend(*fleet.faults)
        fleet.check()
