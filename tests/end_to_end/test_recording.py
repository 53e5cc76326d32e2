"""A real controller records and is killed; the replay of its folder, and its review, tell what it found."""

import json
import subprocess
import sys

from tests.end_to_end.running import ROOT, Healthguard, xid


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "healthguard", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reading(node, boot_id="a", **signals):
    gpu = {"uuid": f"GPU-{node}", "index": 0, "pci": "0000:3b:00", "signals": {"temperature": 50} | signals}
    return {"node": node, "boot_id": boot_id, "time": 5, "gpus": [gpu]}


def test_a_live_run_and_the_replay_of_its_recording_agree(tmp_path):
    with Healthguard(tmp_path) as live:
        live.write_rules({"name": "warm", "when": "avg(temperature[2s]) > 70", "for": "500ms", "severity": "ticket"})
        live.start(record={"folder": "recording"})
        live.post(xid("gpu1", boot_id="a"))

        def warm():
            live.post(reading("gpu2", temperature=75))
            live.post(reading("gpu3"))
            return live.rules("gpu2")

        live.wait(warm, "the windowed finding")
        found = live.node("gpu1")["findings"] + live.node("gpu2")["findings"]
        live.wait(lambda: live.post(reading("gpu1", "b")) or not live.rules("gpu1"), "the reboot to repair it")

        def on_disk():
            lines = live.request("GET", "/metrics")[1].decode().splitlines()
            values = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
            return float(values["healthguard_recording_written_total"]) >= float(values["healthguard_reports_total"])

        live.wait(on_disk, "the recording to be written")
        live.restart()
        live.post(xid("gpu3", boot_id="a"))
        found += live.node("gpu3")["findings"]
        assert live.request("POST", "/v1/release", {"nodes": "gpu3"})[0] == 200
        assert live.request("GET", "/v1/review?horizon=soon")[0] == 400
        rows = {row["rule"]: row for row in json.loads(live.request("GET", "/v1/review")[1])["rules"]}
        text = command("policy", "review", "--controller", live.url)
        assert live.stop() == 0

    assert [(rows[rule]["fired"], rows[rule]["overridden"]) for rule in ("fatal-xid", "warm")] == [(2, 1), (1, 0)]
    assert "warm" in text and "warm" not in text.partition("Never fired: ")[2]
    output = command("policy", "replay", tmp_path / "recording", "--config", live.config_file, "--json")
    replayed = json.loads(output)["findings"]
    assert [(one["rule"], one["subject"]) for one in replayed] == [(one["rule"], one["subject"]) for one in found]
    assert [one["cleared"] is None for one in replayed] == [False, True, False]
    assert [replayed[0]["opened"], replayed[2]["opened"]] == [found[0]["opened"], found[2]["opened"]]
