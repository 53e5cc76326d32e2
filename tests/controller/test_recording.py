"""The recorder's files, and that their replay finds what the controller found, on a virtual clock."""

import asyncio
import errno
import gzip
import os
import random
import threading

import pytest
from msgspec.structs import replace

from healthguard.adapters.store.store import Store
from healthguard.cli.recordings import read_recording
from healthguard.config.policies import load_policy
from healthguard.config.sections import read_size
from healthguard.controller.controller import Adapters, Controller
from healthguard.controller.job_reconciler import JobReconciler
from healthguard.controller.recording import recorder as recorder_module
from healthguard.controller.recording.files import RotatingWriter
from healthguard.controller.recording.inputs import InputRecorder
from healthguard.controller.recording.recorder import Recorder
from healthguard.core.core import Core
from healthguard.core.inputs import RunCommand
from healthguard.core.options import CoreOptions, PlannerOptions
from healthguard.model.allocations import Allocation
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.errors import InputError
from healthguard.model.jobs import JobReport
from healthguard.model.recording import Gap, Held, Listed, Released, Unlisted
from healthguard.model.repairs import Outcome
from healthguard.model.report import Event, Gpu, Job, Process, Report
from healthguard.model.samples import Sample, Samples
from healthguard.model.scheduling import NodeView, Owner
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions
from healthguard.policy.compiler import parse_policy
from healthguard.tools.replay import replay
from tests.controller.rig import Clock, running, until
from tests.core.world import Store as Memory

T0 = 1_800_000_000.0
DAY = 86_400


def recorder_in(folder, max_size=2**30, max_age=30 * DAY, cluster="train", schedulers=()):
    return Recorder(RotatingWriter(folder, max_size, max_age), cluster, schedulers)


def record(recorder, *offsets):
    for offset in offsets:
        recorder.add(Report("gpu1", time=T0 + offset))
    recorder.flush()


def entries(path, kind=Report):
    return [entry for _, entry in read_recording(str(path)) if isinstance(entry, kind)]


def offsets(path):
    return [report.time - T0 for report in entries(path)]


def test_a_file_reads_up_to_any_cut(tmp_path):
    recorder, ends = recorder_in(tmp_path), []
    for second in range(4):
        record(recorder, second)
        ends.append(recorder.reel.size)
    assert offsets(tmp_path) == [0, 1, 2, 3], "while it is being written"
    recorder.reel.close()
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    assert gzip.decompress(whole).count(b"\n") == 5
    for cut in range(2, len(whole)):
        file.write_bytes(whole[:cut])
        read = offsets(tmp_path)
        assert read == [0, 1, 2, 3][: len(read)] and len(read) >= sum(end <= cut for end in ends)


def test_runs_are_read_in_time_order_with_a_gap_between_them(tmp_path):
    record(recorder_in(tmp_path), 0, 1)
    record(recorder_in(tmp_path), 500)
    record(recorder_in(tmp_path), 499, 501)
    min(tmp_path.iterdir()).rename(tmp_path / "z.jsonl.gz")
    assert offsets(tmp_path) == [0, 1, 499, 501, 501]
    assert entries(tmp_path, Gap)[0] == Gap(T0 + 1, T0 + 499, restart=True)


def test_the_size_bound_holds_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    recorder, dice = recorder_in(tmp_path, max_size=50_000), random.Random(1)
    for second in range(300):
        recorder.add(Report("gpu1", time=T0 + second, boot_id=dice.randbytes(250).hex()))
        recorder.flush()
        assert recorder.reel.size == sum(path.stat().st_size for path in tmp_path.glob("*.gz")) <= 50_000
    kept = offsets(tmp_path)
    assert kept == list(range(300 - len(kept), 300)) and 100 < len(kept) < 300
    assert (tmp_path / "notes.txt").exists() and not entries(tmp_path, Gap)


def test_old_files_go_and_each_file_repeats_what_schedulers_said(tmp_path):
    recorder, holding = recorder_in(tmp_path, max_age=1600), (Allocation(node="gpu1", job=Job("7"), count=1),)
    recorder.add(Listed(T0, "slurm", "gpu1", partitions=("train",)))
    recorder.add(Held(T0, "slurm", {}, complete=True))
    recorder.add(Held(T0, "slurm", {"gpu1": holding}))
    for second in range(0, 5000, 50):
        record(recorder, second)
    assert 4950 - 1800 <= offsets(tmp_path)[0] <= 4950 - 1600
    last = max(tmp_path.iterdir())
    assert [one.partitions for one in entries(last, Listed)] == [("train",)]
    assert [(one.nodes, one.complete) for one in entries(last, Held)] == [({"gpu1": holding}, True)]


def test_a_node_that_left_during_a_restart_is_unlisted(tmp_path):
    for start, names in ((0, ["gpu1", "gpu2"]), (100, ["gpu1"])):
        recorder = recorder_in(tmp_path)
        for name in names:
            recorder.add(Listed(T0 + start, "slurm", name))
        record(recorder, start, start + 70)
    assert [one.name for one in entries(tmp_path, Unlisted)] == ["gpu2"]


def test_a_full_disk_drops_and_counts_and_recording_resumes(tmp_path, monkeypatch):
    recorder, write = recorder_in(tmp_path), os.write

    def full(file, data):
        write(file, data[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    record(recorder, 0)
    with monkeypatch.context() as patch:
        patch.setattr("healthguard.controller.recording.files.os.write", full)
        record(recorder, 1, 2)
        record(recorder, 3)
    assert (recorder.dropped, recorder.error) == (3, "No space left on device")
    record(recorder, 4)
    assert (offsets(tmp_path), recorder.written, recorder.error) == ([0, 4], 2, None)
    assert entries(tmp_path, Gap) == [Gap(T0, T0 + 4)] and len(list(tmp_path.iterdir())) == 2


def test_a_hung_disk_holds_up_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_QUEUED", 100)
    recorder, entered, freed = recorder_in(tmp_path), threading.Event(), threading.Event()
    write = recorder.reel.write
    recorder.reel.write = lambda *given: (entered.set(), freed.wait(), write(*given))
    writer = threading.Thread(target=record, args=(recorder, 0), daemon=True)
    writer.start()
    entered.wait()
    for second in range(1, 11):
        recorder.add(Report("gpu1", time=T0 + second))
    assert recorder.dropped == 7
    freed.set()
    writer.join()
    recorder.flush()
    record(recorder, 11)
    assert offsets(tmp_path) == [0, 1, 2, 3, 11] and entries(tmp_path, Gap) == [Gap(T0 + 3, T0 + 11)]


def test_a_deleted_file_is_begun_again(tmp_path):
    recorder = recorder_in(tmp_path)
    record(recorder, 0)
    next(tmp_path.iterdir()).unlink()
    record(recorder, 1)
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
        ({"a.jsonl": HEADER.replace('"version":1', '"version":2')}, "a.jsonl:1.*format 2"),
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


POLICY = parse_policy("""
version: 1
rules:
  - {name: fatal, xid: [79], severity: page, action: cordon}
  - {name: hot, when: "avg(temperature[2m]) > 80", for: 1m, clear: 1m, severity: ticket, match: {labels: {pool: a}}}
  - {name: stranded, when: allocated and util < 0.01, for: 2m, clear: 1m, severity: ticket}
  - {name: queried, when: power > 600, for: 30s, clear: 1m, severity: ticket}
  - {name: slow, scope: job, when: tokens_per_second < 10, for: 30s, clear: 1m, severity: ticket}
  - {name: silent, scope: node, when: silent, clear: 1m, severity: ticket}
""")
TIMING = TimingOptions(boot_grace=60, stale_after=60, offline=True)


class Site:
    """A controller that is driven by hand, as its loop would."""

    def __init__(self, folder, store, seed):
        self.folder, self.store, self.dice = folder, store, random.Random(seed)
        self.clock, self.memory, self.findings = Clock(), Memory(), {}
        self.boots = {f"gpu{number}": 0 for number in range(6)}
        self.states, self.held = dict.fromkeys(self.boots, "well"), {}
        self.start()

    def view(self, name):
        return NodeView(name=name, gpus=1, boot_id=f"b{self.boots[name]}", labels={"pool": "ab"[name > "gpu3"]})

    def start(self):
        self.core = Core(
            POLICY, CoreOptions(TIMING, PlannerOptions(schedulers={"k": None})), self.clock(), self.memory.snapshot()
        )
        self.recorder = recorder_in(self.folder, max_age=16 * 3600, schedulers=["k"])
        self.controller = Controller(
            self.core, self.store, Adapters({"k": None}, recorder=self.recorder), self.clock, 1
        )
        self.controller.committer.add = lambda changes, *_: (
            self.memory.commit(changes),
            self.findings.update(changes.findings),
        )
        self.link = self.controller.reconcilers["k"]
        self.jobs = JobReconciler("k", None, self.controller)
        self.link.synced([self.view(name) for name in self.boots])

    def step(self):
        self.clock.now += 10
        self.controller.decide()
        self.clock.now += 1
        name, luck = self.dice.choice(list(self.boots)), self.dice.random()
        if luck < 0.25:
            self.states[name] = self.dice.choice(["well", "hot", "idle", "hungry", "slow", "silent"])
        elif luck < 0.28:
            self.controller.take(Report(name, events=[Event(code=79, index=0)]))
        elif luck < 0.32:
            self.boots[name] += 1
            self.link.changed(self.view(name))
        elif luck < 0.34:
            verb, seconds = self.dice.choice([(Command.RELEASE, None), (Command.MAINTENANCE, 200)])
            self.controller.run_command(RunCommand(verb, CommandRequest(nodes=name, seconds=seconds), "ana"))
        busy = [name for name, state in self.states.items() if state in ("idle", "slow")]
        self.jobs.allocations({name: [Allocation(node=name, job=Job(f"j-{name}"), count=1)] for name in busy}, True)
        for name, state in self.states.items():
            signals = {"temperature": 95 if state == "hot" else 50, "util": 0 if state == "idle" else 1}
            if state != "silent":
                self.controller.take(Report(name, time=5, gpus=[Gpu(f"GPU-{name}", 0, signals=signals)]))
            self.controller.job_report(JobReport(f"j-{name}", {"tokens_per_second": 1 if state == "slow" else 99}))
        power = [Sample(700 if state == "hungry" else 100, name, index=0) for name, state in self.states.items()]
        self.controller.samples(Samples(POLICY.registry.find(Scope.GPU, "power"), [*power, Sample(float("nan"))]))
        self.controller.decide()
        self.clock.now -= 1
        self.recorder.flush()


def told(findings):
    return sorted((one.rule, one.subject, one.opened, one.cleared or 0) for one in findings)


@pytest.mark.parametrize("seed", range(2))
def test_the_replay_of_a_recording_finds_what_the_controller_found(tmp_path, seed):
    async def live():
        store = await Store.open(tmp_path / "state")
        site = Site(tmp_path / "recording", store, seed)
        for step in range(500):
            site.step()
            if step == 100:
                site.clock.now += 900
                site.start()
        await store.close()
        return site.findings.values()

    found = asyncio.run(live())
    replayed = replay(read_recording(str(tmp_path / "recording")), "recording", POLICY, CoreOptions(TIMING))
    assert {finding.rule for finding in found} == {rule.name for rule in POLICY.rules}
    # At a restart or the end of maintenance, the two may judge a step or two apart.
    near = [(*one[:2], *(pytest.approx(time, abs=2 * TIMING.interval) for time in one[2:])) for one in told(found)]
    assert told(replayed.findings) == near
    assert len(set(told(found)) - set(told(replayed.findings))) <= 2


def test_free_text_that_no_rule_reads_is_not_recorded(tmp_path):
    recorder, gpu = recorder_in(tmp_path), Gpu(index=0, processes=[Process(7, "train --key hunter2")])
    InputRecorder(None, recorder).report(Report("gpu1", time=5, gpus=[gpu], outcome=Outcome("1", True, "hunter2")), T0)
    recorder.flush()
    assert entries(tmp_path) == [Report("gpu1", time=T0, gpus=[Gpu(index=0, processes=[Process(7)])])]
    assert not next(tmp_path.iterdir()).stat().st_mode & 0o007


def test_removing_our_mark_is_recorded_as_a_release_and_our_marks_are_not(tmp_path):
    recorder = recorder_in(tmp_path / "recording", schedulers=["fake"])

    async def live():
        async with running(
            tmp_path, prepare=lambda controller: setattr(controller.input_recorder, "recorder", recorder)
        ) as rig:
            await rig.post({"node": "gpu1", "events": [{"code": 79, "index": 0}]})
            await until(lambda: rig.scheduler.out() and not rig.controller.reconcilers["fake"].pending)
            rig.clock.now += 30
            rig.controller.reconcilers["fake"].changed(replace(rig.scheduler.views["gpu1"], stopped_by=Owner.NOBODY))
            return await rig.get("/v1/review")

    assert asyncio.run(live())["rules"][0]["overridden"] == 1
    recorder.flush()
    folder = tmp_path / "recording"
    assert entries(folder, Released) == [Released(T0 + 30, ("gpu1",))] and len(entries(folder, Listed)) == 3
    (finding,) = replay(read_recording(str(folder)), "recording", load_policy([]), CoreOptions()).findings
    assert (finding.opened, finding.cleared) == (T0, T0 + 30)
