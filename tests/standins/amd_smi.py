"""A stand-in amd-smi program, which prints what a test has put in its folder."""

import json
import os

_SCRIPT = """#!/bin/sh
cd "${0%/*}" || exit 1
echo "$1 $$" >> runs
[ "$2" = --json ] || exit 2
while [ -e hang ]; do sleep 0.05; done
[ -e "$1.json" ] || { echo "amdgpu not found in modules" >&2; exit 255; }
cat "$1.json"
"""


class FakeAmdSmi:
    def __init__(self, folder, gpus=2):
        self.folder, self.program = folder, folder / "amd-smi"
        folder.mkdir(parents=True)
        self.program.write_text(_SCRIPT)
        self.program.chmod(0o755)
        self.env = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        self.fit(range(gpus))

    def fit(self, cards):
        """The cards that the driver has, each known by a number that its index need not be."""
        for command, describe in {
            "metric": lambda card: {"temperature": {"hotspot": {"value": 50 + card, "unit": "C"}}},
            "static": lambda card: {
                "asic": {"market_name": "MI300X"},
                "driver": {"version": "6.10.5"},
                "limit": {"slowdown_hotspot_temperature": {"value": 100 + card, "unit": "C"}},
            },
            "list": lambda card: {"uuid": f"amd-{card}", "bdf": f"0000:c{card}:00.0"},
        }.items():
            entries = [{"gpu": index, **describe(card)} for index, card in enumerate(cards)]
            (self.folder / f"{command}.json").write_text(json.dumps(entries))

    @property
    def runs(self):
        """The command and pid of each run."""
        return [tuple(line.split()) for line in (self.folder / "runs").read_text().splitlines()]
