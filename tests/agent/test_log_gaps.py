from healthguard.agent.log_gaps import FILE, REPORTED_FOR, LogGaps
from healthguard.model.report import Report


def test_a_gap_is_told_once_and_reported_for_an_hour_across_restarts(tmp_path):
    now = 1e9

    def reported():
        LogGaps(tmp_path, lambda: now).annotate(report := Report("gpu1"))
        return report.signals.get("kernel_log_missed"), report.notes.get("kernel_log_missed")

    assert reported() == (None, None)
    gaps = LogGaps(tmp_path, lambda: now)
    assert [gaps.add("kern.log: truncated") for _ in range(2)] == [True, False]
    now += REPORTED_FOR - 1
    assert reported() == (1, "kern.log: truncated")
    now += 1
    assert reported() == (0, None)
    (tmp_path / FILE).write_bytes(b"\xff\0")
    assert reported() == (None, None)
