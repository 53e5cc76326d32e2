"""What the recorder writes, and how its files are read back."""

import asyncio
import errno
import gzip
import os
import random
import threading

import pytest
from msgspec.structs import replace

from healthguard.config.policies import load_policy
from healthguard.config.sections import read_size
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.features.recording import writer as writer_module
from healthguard.features.recording.files import RotatingFiles
from healthguard.features.recording.reader import read_recording
from healthguard.features.recording.recorder import InputRecorder
from healthguard.features.recording.schema import GapLine, JobsLine, ListedLine, ReleasedLine, UnlistedLine
from healthguard.features.recording.writer import RecordingWriter
from healthguard.model.allocations import Allocation
from healthguard.model.errors import InputError
from healthguard.model.repairs import TaskOutcome
from healthguard.model.report import Gpu, Job, Process, Report
from healthguard.model.scheduling import Owner
from healthguard.tools.replay import replay
from tests.controller.rig import running, until

T0 = 1_800_000_000.0
DAY = 86_400


def writer_in(folder, max_size=2**30, max_age=30 * DAY, cluster="train"):
    return RecordingWriter(RotatingFiles(folder, max_size, max_age), cluster)


def record(writer, *offsets):
    for offset in offsets:
        writer.add(Report("gpu1", time=T0 + offset))
    writer.flush()


def entries(path, kind=Report):
    return [entry for _, entry in read_recording(str(path)) if isinstance(entry, kind)]


def offsets(path):
    return [report.time - T0 for report in entries(path)]


def test_a_file_reads_up_to_any_cut(tmp_path):
    writer, ends = writer_in(tmp_path), []
    for second in range(4):
        record(writer, second)
        ends.append(writer.files.size)
    assert offsets(tmp_path) == [0, 1, 2, 3], "while it is being written"
    writer.files.close()
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    assert gzip.decompress(whole).count(b"\n") == 5
    for cut in range(2, len(whole)):
        file.write_bytes(whole[:cut])
        read = offsets(tmp_path)
        assert read == [0, 1, 2, 3][: len(read)] and len(read) >= sum(end <= cut for end in ends)


def test_runs_are_read_in_time_order_with_a_gap_between_them(tmp_path):
    record(writer_in(tmp_path), 0, 1)
    record(writer_in(tmp_path), 500)
    record(writer_in(tmp_path), 499, 501)
    min(tmp_path.iterdir()).rename(tmp_path / "z.jsonl.gz")
    assert offsets(tmp_path) == [0, 1, 499, 501, 501]
    assert entries(tmp_path, GapLine)[0] == GapLine(T0 + 1, T0 + 499, restart=True)


def test_the_size_bound_holds_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    writer, dice = writer_in(tmp_path, max_size=50_000), random.Random(1)
    for second in range(300):
        writer.add(Report("gpu1", time=T0 + second, boot_id=dice.randbytes(250).hex()))
        writer.flush()
        assert writer.files.size == sum(path.stat().st_size for path in tmp_path.glob("*.gz")) <= 50_000
    kept = offsets(tmp_path)
    assert kept == list(range(300 - len(kept), 300)) and 100 < len(kept) < 300
    assert (tmp_path / "notes.txt").exists() and not entries(tmp_path, GapLine)


def test_old_files_go_and_each_file_repeats_what_schedulers_said(tmp_path):
    writer, holding = writer_in(tmp_path, max_age=1600), (Allocation(node="gpu1", job=Job("7"), count=1),)
    writer.add(ListedLine(T0, "slurm", "gpu1", partitions=("train",)))
    writer.add(JobsLine(T0, "slurm", {}, complete=True))
    writer.add(JobsLine(T0, "slurm", {"gpu1": holding}))
    for second in range(0, 5000, 50):
        record(writer, second)
    assert 4950 - 1800 <= offsets(tmp_path)[0] <= 4950 - 1600
    last = max(tmp_path.iterdir())
    assert [one.partitions for one in entries(last, ListedLine)] == [("train",)]
    assert [(one.nodes, one.complete) for one in entries(last, JobsLine)] == [({"gpu1": holding}, True)]


def test_in_format_1_a_node_that_left_during_a_restart_is_unlisted(tmp_path):
    for start, names in ((0, ["gpu1", "gpu2"]), (100, ["gpu1"])):
        writer = writer_in(tmp_path)
        writer.header = replace(writer.header, version=1)
        for name in names:
            writer.add(ListedLine(T0 + start, "slurm", name))
        record(writer, start, start + 70)
    assert [one.name for one in entries(tmp_path, UnlistedLine)] == ["gpu2"]


def test_a_full_disk_drops_and_counts_and_recording_resumes(tmp_path, monkeypatch):
    writer, write = writer_in(tmp_path), os.write

    def full(file, data):
        write(file, data[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    record(writer, 0)
    with monkeypatch.context() as patch:
        patch.setattr("healthguard.features.recording.files.os.write", full)
        record(writer, 1, 2)
        record(writer, 3)
    assert (writer.dropped, writer.error) == (3, "No space left on device")
    record(writer, 4)
    assert (offsets(tmp_path), writer.written, writer.error) == ([0, 4], 2, None)
    assert entries(tmp_path, GapLine) == [GapLine(T0, T0 + 4)] and len(list(tmp_path.iterdir())) == 2


def test_a_hung_disk_holds_up_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_QUEUED", 100)
    writer, entered, freed = writer_in(tmp_path), threading.Event(), threading.Event()
    write = writer.files.write
    writer.files.write = lambda *given: (entered.set(), freed.wait(), write(*given))
    thread = threading.Thread(target=record, args=(writer, 0), daemon=True)
    thread.start()
    entered.wait()
    for second in range(1, 11):
        writer.add(Report("gpu1", time=T0 + second))
    assert writer.dropped == 7
    freed.set()
    thread.join()
    writer.flush()
    record(writer, 11)
    assert offsets(tmp_path) == [0, 1, 2, 3, 11] and entries(tmp_path, GapLine) == [GapLine(T0 + 3, T0 + 11)]


def test_a_deleted_file_is_begun_again(tmp_path):
    writer = writer_in(tmp_path)
    record(writer, 0)
    next(tmp_path.iterdir()).unlink()
    record(writer, 1)
    assert offsets(tmp_path) == [1]


HEADER = '{"record":"header","time":1,"version":1,"cluster":"a","began":"start"}\n'


def test_a_bad_line_of_the_controllers_costs_only_itself(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(HEADER + '{"node":5}\n{"time":2, "record":"tick"}\n{"node":"a","time":3}\n{"no')
    assert [entry.time for _, entry in read_recording(str(tmp_path))] == [1, 2, 3]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "a.jsonl:2" in warning


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no recording"),
        ({"a.jsonl": HEADER.replace('"version":1', '"version":3')}, "a.jsonl:1.*format 3"),
        ({"a.jsonl": HEADER, "b.jsonl": HEADER.replace('"a"', '"b"')}, "clusters a and b"),
        ({"a.jsonl": HEADER + '{"node":"a","time":900}\n', "b.jsonl": HEADER}, "b.jsonl:1.*overlaps"),
        ({"a.jsonl": '{"node":"a","time":9}\n{"node":\n'}, "a.jsonl:2"),
    ],
)
def test_bad_folders(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        entries(tmp_path)


def test_sizes():
    assert [read_size(text) for text in ("10GiB", "1.5 gb", "2Mi")] == [10 * 2**30, 1_500_000_000, 2 * 2**20]
    for bad in (10, "1KiB", "-1GB", "lots", None):
        with pytest.raises(ValueError, match=r"size|at least"):
            read_size(bad)


def test_free_text_that_no_rule_reads_is_not_recorded(tmp_path):
    writer, gpu = writer_in(tmp_path), Gpu(index=0, processes=[Process(7, "train --key hunter2")])
    recorder = InputRecorder(Core(load_policy([]), CoreOptions(), T0), writer)
    recorder.applied(Report("gpu1", time=5, gpus=[gpu], outcome=TaskOutcome("1", True, "hunter2")), T0)
    writer.flush()
    assert entries(tmp_path) == [Report("gpu1", time=T0, gpus=[Gpu(index=0, processes=[Process(7)])])]
    assert not next(tmp_path.iterdir()).stat().st_mode & 0o007


def test_removing_our_mark_is_recorded_as_a_release_and_our_marks_are_not(tmp_path):
    writer = writer_in(tmp_path / "recording")

    async def live():
        async with running(
            tmp_path, prepare=lambda controller: setattr(controller, "observer", InputRecorder(controller.core, writer))
        ) as rig:
            await rig.post({"node": "gpu1", "events": [{"code": 79, "index": 0}]})
            await until(lambda: rig.scheduler.out() and not rig.controller.reconcilers["fake"].pending)
            rig.clock.now += 30
            rig.controller.reconcilers["fake"].changed(replace(rig.scheduler.views["gpu1"], stopped_by=Owner.NOBODY))
            return await rig.get("/v1/review")

    assert asyncio.run(live())["rules"][0]["overridden"] == 1
    writer.flush()
    folder = tmp_path / "recording"
    assert entries(folder, ReleasedLine) == [ReleasedLine(T0 + 30, ("gpu1",))] and len(entries(folder, ListedLine)) == 3
    (finding,) = replay(read_recording(str(folder)), "recording", load_policy([]), CoreOptions()).findings
    assert (finding.opened, finding.cleared) == (T0, T0 + 30)
