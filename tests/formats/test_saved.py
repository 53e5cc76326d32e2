import json

import pytest

from healthguard.adapters.formats.saved import parse_saved
from healthguard.model.errors import InputError
from tests.formats.scrapes import dcgm

XID = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
REPORT = {"node": "gpu7", "source": "agent", "events": [{"code": 79, "text": XID}]}


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        (XID, ["kernel-log"]),
        (json.dumps({"MESSAGE": XID, "_TRANSPORT": "kernel", "_HOSTNAME": "node"}), ["kernel-log"]),
        (dcgm("GPU_TEMP", 40), ["exporter"]),
        (dcgm("GPU_TEMP", 40) + XID, ["exporter", "kernel-log"]),
        (dcgm("GPU_TEMP", 40) + XID.replace("NVRM", "\x1b[31mNV\x1b[mRM"), ["exporter", "kernel-log"]),
        (dcgm("GPU_TEMP", 40) + json.dumps({"MESSAGE": list(XID.encode())}), ["exporter", "kernel-log"]),
        (json.dumps(REPORT), ["agent"]),
        (f"```json\n{json.dumps([REPORT], indent=2)}\n```", ["agent"]),
    ],
)
def test_a_format_is_told_by_its_content(text, sources):
    assert [report.source for report in parse_saved(text, "given", "saved", {}).reports] == sources


@pytest.mark.parametrize(
    ("text", "cause"),
    [(" \n", "it is empty"), ("<html>", "its format"), ('{"a": 1}', "its format"), ('up{job="a"} 1', "no GPU series")],
)
def test_anything_else_is_refused(text, cause):
    with pytest.raises(InputError, match=f"^saved: .*{cause}"):
        parse_saved(text, "given", "saved", {})
