"""Several tools name a GPU in different ways. Their output must give one verdict on the same GPUs."""

from itertools import permutations

import pytest

from healthguard.adapters.formats.saved import parse_saved
from healthguard.config.policies import load_policy
from healthguard.tools.check import check
from tests.formats.test_ib_tools import ibstat
from tests.vendors.test_dcgmi import version_4
from tests.vendors.test_smi_nvlink import SXM, status
from tests.vendors.test_smi_table import row, table

PARTS = (
    table(*(row(index, ecc, name=SXM) for index, ecc in enumerate("004"))),
    status("+-", "++", "++"),
    version_4("Fail") + "\n" + ibstat("mlx5_0", "Down"),
)
POLICY = load_policy([])


@pytest.mark.parametrize("parts", list(permutations(PARTS)), ids=range(6))
def test_one_paste_of_several_tools_in_any_order(parts):
    saved = parse_saved("".join(parts), "n1", "saved", {})
    [node] = check(saved, POLICY, 1.8e9)
    assert sorted((gpu.index, gpu.pci[5:7], gpu.uuid[-1]) for gpu in node.gpus) == [
        (0, "2a", "0"),
        (1, "2b", "1"),
        (2, "2c", "2"),
    ]
    found = {(finding.rule, finding.evidence.gpu.index) for finding in node.findings}
    assert found == {("uncorrectable-ecc", 2), ("diagnostic-failed", 1)}
    assert ([port.name for port in node.ports], saved.unread) == (["mlx5_0/1"], [])


@pytest.mark.parametrize(
    "readings",
    [
        'DCGM_FI_DEV_GPU_TEMP{gpu="0",modelName="NVIDIA H100"} 50\n\n',
        '<nvidia_smi_log><gpu id="00000000:2A:00.0">\n<product_name>NVIDIA H100</product_name>\n',
    ],
)
def test_a_kernel_message_below_readings_keeps_its_line_number(readings):
    saved = parse_saved(f"{readings}NVRM: Xid (PCI:0000:2a:00): 79, GPU has fallen off the bus.\n", "n1", "saved", {})
    assert [(event.code, event.id) for report in saved.reports for event in report.events] == [(79, "saved:3")]
