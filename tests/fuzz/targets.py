"""Each of our parsers as a function of bytes, with the errors that are its way to refuse, and inputs to start from."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import msgspec

from healthguard.adapters.formats.exporters import parse_scrape
from healthguard.adapters.formats.ib_tools import parse_ports
from healthguard.adapters.formats.kernel_log import parse_kernel_log
from healthguard.adapters.formats.kernel_messages import read_record
from healthguard.adapters.formats.reports import read_lines
from healthguard.adapters.formats.saved import parse_saved
from healthguard.adapters.schedulers.kubernetes.nodes import read_node
from healthguard.adapters.schedulers.kubernetes.objects import NodeObject
from healthguard.adapters.schedulers.slurm import gres, job_listing, notes, rest_replies, topology
from healthguard.adapters.schedulers.slurm.listing import NodeListing
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode
from healthguard.adapters.sources import pod_resources
from healthguard.adapters.sources.pod_resources_grpc import CallError
from healthguard.agent.config import AgentFile
from healthguard.agent.gate import wire
from healthguard.config.policies import load_policy
from healthguard.config.settings import ConfigFile
from healthguard.core.core import Core
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.options import CoreOptions
from healthguard.features.recording.reader import read_entries
from healthguard.model import hosts
from healthguard.model.durations import parse_duration
from healthguard.model.errors import UserError
from healthguard.model.records import Snapshot
from healthguard.model.signals import Registry, Scope
from healthguard.model.text import decode, format_duration
from healthguard.policy.compiler import parse_policy
from healthguard.policy.conditions import compile_condition
from healthguard.policy.grammar import ExpressionError
from healthguard.policy.summaries import compile_summary
from healthguard.tools.policy_test import series
from healthguard.tools.policy_test.sections import SuiteSection
from healthguard.vendors.amd.rocm_smi import parse_rocm_smi
from healthguard.vendors.amd.smi import parse_amd_identities, parse_amd_smi
from healthguard.vendors.nvidia.dcgmi import judge_diagnostic, parse_diagnostic
from healthguard.vendors.nvidia.dcgmi_health import parse_health
from healthguard.vendors.nvidia.smi import parse_nvidia_smi, why_unreadable
from healthguard.vendors.nvidia.smi_errors import parse_errors
from healthguard.vendors.nvidia.smi_nvlink import parse_nvlink
from healthguard.vendors.nvidia.smi_table import parse_table
from healthguard.yamlconf.loader import load_document


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    refusals: tuple[type[Exception], ...]
    seeds: tuple[bytes, ...]

    def __call__(self, data):
        """Returns whether the input was taken."""
        try:
            self.parse(data)
        except self.refusals:
            return False
        return True


TARGETS: dict[str, Target] = {}


def target(*seeds, refusals=(UserError,)):
    def register(parse):
        encoded = tuple(seed if isinstance(seed, bytes) else seed.encode() for seed in seeds)
        TARGETS[parse.__name__] = Target(parse, refusals, encoded)
        return parse

    return register


XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=a, GPU has fallen off the bus."
LOGS = (
    f"[  12.5] {XID}\n[  13.0] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32\n",
    f"Jan  2 03:04:05 n1 kernel: {XID}\n-- Boot 0123456789abcdef0123456789abcdef --\n",
    f"3,881,1250,-;{XID}\n3,882,1251,-;amdgpu 0000:0c:00.0: amdgpu: GPU reset begin!\n",
    f'{{"MESSAGE": "{XID}", "_HOSTNAME": "n1", "_BOOT_ID": "ab", "__REALTIME_TIMESTAMP": "17"}}\n',
    "2026-01-02T03:04:05+00:00 n1 kernel: NVRM: GPU at PCI:0000:3b:00: GPU-a1\nmessage repeated 3 times: [ x]\n",
)
SCRAPES = (
    '# TYPE DCGM_FI_DEV_GPU_TEMP gauge\nDCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a",Hostname="n1",pod="p"} 61 17\n'
    'DCGM_FI_DEV_XID_ERRORS{gpu="0",UUID="GPU-a",err_code="79",GPU_I_ID="1",hpc_job="4"} 79\n'
    'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{gpu="0"} 8\nDCGM_EXP_XID_ERRORS_COUNT{gpu="0",xid="13"} 2\n',
    'node_infiniband_state_id{device="mlx5_0",port="1"} 4\ngpu_health{gpu_id="0",hostname="n1"} 1\n',
)
SMI = (
    '<nvidia_smi_log><driver_version>580.1</driver_version><attached_gpus>1</attached_gpus><gpu id="0000:3B:00.0">'
    "<uuid>GPU-a</uuid><minor_number>0</minor_number><temperature><gpu_temp>61 C</gpu_temp></temperature><processes>"
    "<process_info><pid>1</pid><process_name>a<b</process_name></process_info></processes></gpu></nvidia_smi_log>",
    "====NVSMI LOG====\nAttached GPUs : 1\nGPU 00000000:3B:00.0\n    Temperature\n        GPU Current Temp : 61 C\n",
    "index, uuid, temperature.gpu, power.draw [W], clocks_throttle_reasons.active\n0, GPU-a, 61, 70.5 W, 0x08\n",
)
AMD = (
    '[{"gpu": 0, "bdf": "0000:0c:00.0", "uuid": "a", "usage": {"gfx_activity": {"value": 5, "unit": "%"}},'
    ' "temperature": {"hotspot": {"value": 40, "unit": "C"}}, "ecc": {"total_correctable_count": 1}}]'
)
REPORTS = (
    '{"node": "n1", "boot_id": "a", "time": 1, "uptime": 900, "versions": {"driver": "5"}, "signals": {"check.a": 2},'
    ' "ports": [{"name": "p", "signals": {"up": 1}}], "gpus": [{"uuid": "GPU-a", "index": 0, "pci": "0000:3b:00",'
    ' "signals": {"util": 0.9, "remap_failed": 1}, "jobs": [{"id": "4", "started": 1}], "last_xid": 48}],'
    ' "events": [{"id": 8, "kind": "xid", "code": 79, "pci": "0000:3b:00", "count": 2}]}\n'
    '{"node": "n1", "boot_id": "b", "time": 2, "gpus": [{"uuid": "GPU-b", "index": 0, "xid_counts": {"13": 9},'
    ' "mig": [{"instance": 1}], "processes": [{"pid": 1}]}], "job_signals": {"4": {"step": 1}}}\n'
)
MARK = (
    '{"version":1,"cluster":"a","boots":{"reports":"b"},"findings":[{"rule":"r","scope":"gpu","subject":"GPU-a",'
    '"severity":"page","action":"cordon","opened":1}]}'
)


@target(*LOGS)
def kernel_log(data):
    read_record(data)
    parse_kernel_log(decode(data), "n1", "file")


@target(*SCRAPES)
def exposition(data):
    parse_scrape(decode(data), "n1", "file")


@target(*SMI)
def nvidia_smi(data):
    why_unreadable(decode(data), "file")
    parse_nvidia_smi(decode(data), "n1", "file")


@target(AMD)
def amd_smi(data):
    parse_amd_smi(decode(data), "n1", "file")
    parse_amd_identities(decode(data))


@target(
    '{"DCGM Diagnostic": {"test_categories": [{"tests": [{"name": "a", "test_summary": {"status": "Pass"},'
    ' "results": [{"gpu_id": 0, "status": "Fail", "warnings": [{"warning": "b"}]}]}]}]}}',
    refusals=(),
)
def dcgmi(data):
    judge_diagnostic(decode(data))
    parse_diagnostic(decode(data), "n1", "file")


@target(
    "| NVIDIA-SMI 580.1 Driver Version: 580.1 |\n| 0 NVIDIA H200 On | 00000000:3B:00.0 Off | 2 |\n"
    "|ERR! 40C P0 70W / 700W | 1MiB / 900MiB | 5% Default |\n| | | Enabled |\n+--+\n| MIG devices: |\n"
    "| 0 1 0 0 | 1MiB / 9MiB | 16 0 |\n| Processes: |\n| 0 N/A N/A 7 C python 1MiB |\n",
    refusals=(),
)
def nvidia_smi_table(data):
    parse_table(decode(data), "n1", "file")


@target(
    "$ nvidia-smi -i 1\nNo devices were found\nFailed to initialize NVML: a\nNVML library version: 5\n"
    "WARNING: infoROM is corrupted at gpu 0000:3B:00.0\n",
    refusals=(),
)
def nvidia_smi_errors(data):
    parse_errors(decode(data), "n1", "file")


@target(
    "GPU 0: NVIDIA H200 (UUID: GPU-a)\n Link 0: 25 GB/s\n Link 1: <inactive>\n ...\nGPU 1: NVIDIA H200 (UUID: GPU-b)\n"
    "all links are inActive\nGPU 0: a\n Link 0: CRC Errors: 4\n",
    refusals=(),
)
def nvidia_smi_nvlink(data):
    parse_nvlink(decode(data), "n1", "file")


@target(
    "| Overall Health | Failure |\n| GPU | |\n| -> 1 | Failure |\n| -> Memory system | Failure |\n| | XID 48 |\n"
    '{"body": {"Overall Health": {"value": "Warning"}, "GPU": {"children": {"0": {"children": {"Errors": {"children":'
    ' {"Driver": {"value": "Warning", "overflow": ["a"]}}}}}}}}}\n',
    refusals=(),
)
def dcgmi_health(data):
    parse_health(decode(data), "n1", "file")


@target(
    '{"card0": {"PCI Bus": "0000:0c:00.0", "GPU use (%)": "5", "sclk clock speed:": "(9Mhz)"}, "system": {"a": "6"}}',
    refusals=(),
)
def rocm_smi(data):
    parse_rocm_smi(decode(data), "n1", "file")


@target(
    "CA 'a'\n CA type: MT1\n Number of ports: 1\n Port 1:\n  State: Active\n  Rate: 400\n  Link layer: InfiniBand\n"
    "Infiniband device 'a' port 1 status:\n state: 2: INIT\n rate: 2.5 Gb/sec\nibpanic: b\n",
    refusals=(),
)
def ibstat(data):
    parse_ports(decode(data), "n1", "file")


@target(*LOGS, *SCRAPES, *SMI, AMD, REPORTS)
def any_saved_file(data):
    parse_saved(decode(data), "n1", "file", {})


@cache
def _builtin():
    return load_policy([])


@target(REPORTS)
def reports_through_the_engine(data):
    """What was taken must be judged, shown and stored, and what was stored must open."""
    reports, now = [report for _, report in read_lines(decode(data).split("\n"), "file")], 1.8e9
    if not reports:
        return
    core = Core(_builtin(), CoreOptions(), now, Snapshot())
    for report in reports[:4]:
        core.apply(report, now := now + 10)
        core.step(now)
    msgspec.json.encode(core.queries.node_status(core.queries.node_keys(), now))
    for node in core._engine.fleet.nodes.values():
        msgspec.json.decode(msgspec.json.encode(node.record), type=NodeRecord)


@target(
    "increase(ecc_correctable[1h]) > 1e3 and not lost or -util * 2 / (3 - 1) <= median(avg(util[5m]) by job)",
    "all(util > 0.9) and mean(power) > job.age",
    "at {temperature} for {held}",
    refusals=(ExpressionError,),
)
def expressions(data):
    scope = Scope.JOB if data.startswith(b"all") else Scope.GPU
    compile_summary(decode(data), scope, Registry())
    str(compile_condition(decode(data), scope, Registry()))


@target(
    "version: 1\nxid_classes: {degrading: [109]}\nrules:\n- &a {name: a, xid: [fatal, 13], severity: page}\n"
    "- <<: *a\n  name: b\n  count: 2\n  within: 1h\n  match: {nodes: 'n[1-2]', labels: {a: b}}\n  when: util > 0\n"
)
def policy_yaml(data):
    parse_policy(decode(data))


@target(
    "listen: 127.0.0.1:1\ninterval: 10s\nlimits: {max_out: 10%}\nschedulers: [{type: slurm}]\n"
    "sources: [{type: exporter, targets: ['http://n[1-2]:9400/']}]\nnotify: [{type: webhook, url: 'http://a/'}]\n"
)
def config_yaml(data):
    """It is only read: nothing is built from it, so no address in it is used."""
    load_document(decode(data), "file", ConfigFile)


@target("controller: http://a:1\ninterval: 10s\nchecks: [{name: a, command: [b], timeout: 5s}]\n")
def agent_yaml(data):
    load_document(decode(data), "file", AgentFile)


@target(
    "version: 1\ntests:\n- name: a\n  nodes: [{gpus: [{index: 0-1, signals: {util: 0+1x3 _x2}}]}]\n"
    "  events: [{at: 1m, xid: 79}]\n  expect: [{at: 2m, findings: [{rule: a}], actions: {gpu01: cordon}}]\n"
)
def policy_test_yaml(data):
    load_document(decode(data), "file", SuiteSection)


@target("1h30m", "0.5s", "0+10x30 _x5 1x20m 2gi", refusals=(ValueError,))
def durations_and_series(data):
    if b"x" in data:
        series.expand(decode(data), 10, 100)
    else:
        format_duration(parse_duration(decode(data)))


@target("gpu[01-08,11],login", "r[1-2]n[3-4].a", refusals=(ValueError,))
def hostlists(data):
    hosts.fold(decode(data).split(","))
    hosts.expand(decode(data))


@target(
    '{"record":"header","version":1,"time":1,"began":"start","cluster":"a"}\n{"record":"tick","time":1}\n' + REPORTS
)
def recordings(data):
    list(read_entries(decode(data).splitlines(keepends=True), "file", lambda problem: None))


@target(
    "0NodeName=n1 A=b\n   Gres=gpu:8\n   State=IDLE+DRAIN T=1 Weight=1\n   BootTime=1\n   CfgTRES=a\n   Reason=a\n"
    "   Comment=b\n   Extra=c\n   InstanceId=d\n\n",
    "11|1|N/A|N/A|RUNNING|1|1|0|n[1-2]|\n",
    "2gpu:a100:3(IDX:0-1,3),shard:1",
    "3SwitchName=s Level=0 Nodes=n[1-2]\n",
    "4NodeName=n1 Name=gpu File=/dev/nvidia[0-3]\n",
    '5{"nodes": [{"name": "n1", "state": ["IDLE"], "weight": 1, "reason": "", "boot_time": {"number": 1}}]}',
    refusals=(SlurmError,),
)
def slurm_listings(data):
    """The first byte picks the listing."""
    parsers = (
        NodeListing().parse,
        job_listing.parse_queue,
        lambda rest: job_listing.gpu_indexes(decode(rest)),
        topology.parse_topology,
        lambda rest: gres.listed_minors(decode(rest), "n1"),
        rest_replies.nodes_in,
    )
    parsers[sum(data[:1]) % len(parsers)](data[1:])


@target(
    f'{{"healthguard":{{"mark":{MARK},"weight":{{"prior":1,"ours":2}}}}}}',
    f'a [healthguard:{{"mark":{MARK}}}]',
    f'{{"mark":{MARK},"cordoned":true,"taint_key":"a"}}',
    refusals=(),
)
def marks(data):
    text = decode(data)
    for node in (SlurmNode("n1", extra=text), SlurmNode("n1", comment=text)):
        notes.place_note(node, notes.read_note(node))
    source = msgspec.convert({"metadata": {"name": "n1", "uid": "a", "resourceVersion": 1}}, NodeObject)
    annotations = msgspec.structs.replace(source.metadata.annotations, record=text)
    metadata = msgspec.structs.replace(source.metadata, annotations=annotations)
    read_node(msgspec.structs.replace(source, metadata=metadata), "healthguard/unhealthy")


@target(
    '{"ask":"verdict","left":[{"gpu":"a","job":"1","pids":[1]}],"drained":[["a",1]],"gpus":[{"index":0}]}',
    refusals=(msgspec.DecodeError,),
)
def gate_wire(data):
    wire.decode(data, wire.GateRequest)
    wire.decode(data, wire.GateReply)


@target(b"\n\x17\n\x01p\x12\x01n\x1a\x0f\n\x01c\x12\x0a\n\x03gpu\x12\x03a-1", refusals=(CallError,))
def pod_resources_protobuf(data):
    pod_resources.decode(data, data)
