import pytest
from structlog.testing import capture_logs

from healthguard.controller.logs import DecisionLogger
from healthguard.core.core import Core
from healthguard.core.decision import Decision
from healthguard.core.options import CoreOptions
from healthguard.policy.rules import Policy


def test_a_crash_in_one_decision_holds_up_no_later_line():
    def breaking():
        yield "gpu1", "rebooting"
        raise RuntimeError

    journal = DecisionLogger(Core(Policy(()), CoreOptions(), 0))
    with capture_logs() as lines:
        with pytest.raises(RuntimeError):
            journal.note(Decision(None, [], [], [], [], [], breaking(), [], [], []))
        journal.note(Decision(None, [], [], [], [], [], [("gpu2", "rebooting")], [], [], []))
    assert [line["node"] for line in lines] == ["gpu1", "gpu2"]
