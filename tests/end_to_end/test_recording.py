"""A real controller records and is killed; the replay of its folder, and its review, tell what it found."""

import asyncio
import json
import subprocess
import sys

from healthguard.adapters.store.store import Store
from healthguard.features.recording.reader import read_recording
from healthguard.features.recording.schema import StepLine
from tests.end_to_end.running import ROOT, Healthguard, xid


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "healthguard", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reading(node, boot_id="a", **signals):
    gpu = {"uuid": f"GPU-{node}", "index": 0, "pci": "0000:3b:00", "signals": {"temperature": 50} | signals}
    return {"node": node, "boot_id": boot_id, "time": 5, "gpus": [gpu]}


async def stored_findings(state):
    store = await Store.open(state)
    try:
        return (await store.load()).findings + await store.history(None, 100)
    finally:
        await store.close()


def test_a_live_run_and_the_replay_of_its_recording_agree(tmp_path):
    with Healthguard(tmp_path) as live:
        warm = {"name": "warm", "when": "avg(temperature[2s]) > 70", "for": "500ms", "severity": "ticket"}
        live.write_rules(warm | {"clear": "300ms"})
        live.start(record={"folder": "recording"})

        def until_warm_is(is_open, node):
            def reached():
                live.post(reading(node, temperature=75 if is_open else 40))
                live.post(reading("gpu3"))
                return ("warm" in live.rules(node)) == is_open

            live.wait(reached, f"the windowed finding on {node}")

        live.post(xid("gpu1", boot_id="a"))
        until_warm_is(True, "gpu2")
        live.wait(lambda: live.post(reading("gpu1", "b")) or not live.rules("gpu1"), "the reboot to repair it")
        quiet_from = live.node("gpu1")["time"] + 0.5

        def on_disk():
            entries = [entry for _, entry in read_recording(str(tmp_path / "recording"))]
            return any(isinstance(entry, StepLine) and entry.time > quiet_from for entry in entries)

        live.wait(on_disk, "the recording to be written")
        live.restart()
        until_warm_is(False, "gpu2")
        live.post(xid("gpu3", boot_id="a"))
        assert live.request("POST", "/v1/release", {"nodes": "gpu3"})[0] == 200
        live.post(reading("gpu2", temperature=75))
        assert live.stop() == 0

        live.start()
        assert live.request("POST", "/v1/maintenance", {"nodes": "gpu2", "seconds": 0.7})[0] == 200
        until_warm_is(True, "gpu2")
        assert live.request("GET", "/v1/review?horizon=soon")[0] == 400
        rows = {row["rule"]: row for row in json.loads(live.request("GET", "/v1/review")[1])["rules"]}
        text = command("policy", "review", "--controller", live.url)
        assert live.stop() == 0

    assert [(rows[rule]["fired"], rows[rule]["overridden"]) for rule in ("fatal-xid", "warm")] == [(2, 1), (2, 0)]
    assert "warm" in text and "warm" not in text.partition("Never fired: ")[2]
    found = sorted(asyncio.run(stored_findings(live.state)), key=lambda one: one.opened)
    output = command("policy", "replay", tmp_path / "recording", "--config", live.config_file, "--json")
    replayed = json.loads(output)["findings"]
    # A replay clears a finding at its repair, without the soak.
    assert [[one[key] for key in ("id", "rule", "subject", "opened", "cleared")] for one in replayed] == [
        [one.id, one.rule, one.subject, one.opened, one.repaired or one.cleared] for one in found
    ]
    assert [one["cleared"] is None for one in replayed] == [False, False, False, True]
