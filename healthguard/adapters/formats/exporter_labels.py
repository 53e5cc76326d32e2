"""Reads what an exporter's labels say about a series: its host, its GPU, the slice of that GPU, and who uses it.

Prometheus adds labels of its own. If one clashes with the exporter's, Prometheus renames the exporter's label to
`exported_*`, or keeps it under `honor_labels`. In both cases the `pod` label of a free GPU names the exporter's own
pod. One label set cannot always show that, so a plain `pod` is returned separately, and the caller decides from the
host's other series.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

from healthguard.adapters.formats.exporter_metrics import EXPORTERS
from healthguard.model.findings import GpuIdentity
from healthguard.model.identifiers import gpu_uuid
from healthguard.model.report import Job, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.nvidia.dcgm_health import health_variant
from healthguard.vendors.registry import VENDORS

NODE_LABELS = ("node", "kubernetes_node", "node_name", "nodename")
"""How service discovery usually names a target's node."""

JOB_LABELS = ("hpc_job", "job_id", "jobid", "jobId", "JobId", "JobID", "slurm_job_id", "slurm_jobid", "slurmjobid")
"""How exporters, and sites' own versions of them, name a batch job."""

_HOST = ("Hostname", "hostname")
_USER = ("job_user", "hpc_user", "slurm_user", "username", "user", "userid", "user_id")
_NO_JOB = ("", "0")

_BLANK = re.compile(r"<<<.*>>>|n/?a|none|unknown|-1|(?:GPU-)?0[0-]+", re.IGNORECASE)
_SMI_UUID = re.compile(r"(?:GPU-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_HOST_NAME = re.compile(r"(?!localhost(?:\.|$))[\w:][\w.:\-]{0,252}", re.IGNORECASE)
_INSTANCE = re.compile(r"(?:\w+://)?(?:\[([^\]]+)\]|([^:/]+))")
_EXPORTER = re.compile(r"(?:dcgm|metrics|gpu)-exporter")
# Kubernetes draws the end of a DaemonSet pod's name from these characters.
_POD_SUFFIX = re.compile(r"-[bcdfghjklmnpqrstvwxz2456789]{5}$")


class GpuLabels(Struct, frozen=True, gc=False):
    gpu: GpuIdentity
    vendor: str
    host: str | None
    """From the host name label, else from a label that names the Kubernetes node."""
    target: str | None
    """The host that Prometheus scraped."""
    part: str
    """The MIG instance, or the AMD partition after the first. Empty for the GPU itself."""
    instance: int | None
    """The id of the MIG instance."""
    is_partition: bool
    """`part` is a partition, which the exporter lists as if it were another GPU."""
    driver: str | None
    jobs: tuple[Job, ...]
    plain_pod: Job | None
    """The `pod` label. It is the workload, or the exporter's own pod under a name that we did not recognise."""
    renamed: bool
    """Prometheus has moved the workload to `exported_pod`."""
    says_free: bool
    """It has an empty workload label, so the exporter does label workloads."""
    xid: int | None
    variant: str | None
    """What the labels say about the metric's meaning: the type of clock, or how far a health result is trusted."""
    watch: str | None
    """For one of DCGM's health results: the watch, and its error code."""


def gpu_labels(labels: Mapping[str, str], node_labels: tuple[str, ...] | None = None) -> GpuLabels | None:
    """None for a series that is about no GPU. `node_labels` replaces the usual labels that name the node."""
    vendor = next((name for name, exporter in EXPORTERS.items() if exporter.index_label in labels), VENDORS[0].name)
    instance = _whole(labels.get("GPU_I_ID") or labels.get("gpu_instance_id"))
    exporter, part = EXPORTERS[vendor], _part(labels, instance)
    gpu = _identity(labels, exporter.index_label)
    if gpu.uuid is None and gpu.index is None and gpu.pci is None:
        return None
    renamed = _pod(labels, "exported_pod", "exported_namespace", "namespace")
    job_labels = [name for name in JOB_LABELS if name in labels]
    return GpuLabels(
        gpu=gpu,
        vendor=vendor,
        host=_host(labels) if node_labels is None else first_host(labels, node_labels),
        target=target_of(labels),
        part=part,
        instance=instance,
        is_partition=exporter.lists_partitions and bool(part),
        driver=_first(labels, "DCGM_FI_DRIVER_VERSION", "DCGM_FI_SYSTEM_DRIVER_VERSION", "driver_version"),
        jobs=tuple(filter(None, (renamed, _pod(labels, "pod_name", "pod_namespace"), _batch_job(labels, job_labels)))),
        plain_pod=None if renamed or _in_own_pod(labels) else _pod(labels, "pod", "exported_namespace", "namespace"),
        renamed=renamed is not None,
        says_free="" in (labels.get("pod"), labels.get("pod_name")) or any(labels[n] in _NO_JOB for n in job_labels),
        xid=_whole(labels.get("xid")),
        variant=_variant(labels, gpu.model),
        watch=_watch(labels),
    )


def _identity(labels: Mapping[str, str], index_label: str) -> GpuIdentity:
    pci = normal_pci(_first(labels, "pci_bus_id", "pcie_bus_id") or "")
    if index_label not in labels and (found := _SMI_UUID.fullmatch(labels.get("uuid", ""))):
        # This is nvidia_gpu_exporter. A paste may have zeros in place of the UUID, and then nothing tells GPUs apart.
        uuid = gpu_uuid(f"GPU-{found[1].lower()}")
        # A `name` in lower case is a label that service discovery has added.
        name = _first(labels, "modelName", "exported_name", "name")
        model = None if name is None or name.islower() else name
        return GpuIdentity(uuid, _whole(labels.get("index")) if uuid else 0, pci, model, _first(labels, "serial"))
    return GpuIdentity(
        uuid=gpu_uuid(_first(labels, "UUID", "uuid", "gpu_uuid")),
        index=_whole(labels.get(index_label)),
        pci=pci,
        model=_first(labels, "modelName", "model_name", "card_series", "card_model"),
        serial=_first(labels, "serial_number", "DCGM_FI_DEV_SERIAL", "DCGM_FI_DEV_BOARD_SERIAL"),
    )


def _variant(labels: Mapping[str, str], model: str | None) -> str | None:
    if "health_watch" in labels:
        return health_variant(labels["health_watch"], labels.get("health_error_code", ""), model)
    return labels.get("clock_type", "").lower().removeprefix("gpu_clock_type_") or None


def _watch(labels: Mapping[str, str]) -> str | None:
    watch, code = _text(labels, "health_watch"), _first(labels, "health_error_code")
    return watch and (f"watch {watch} ({code})" if code else f"watch {watch}")


def target_of(labels: Mapping[str, str]) -> str | None:
    """The host that Prometheus scraped."""
    found = _INSTANCE.match(labels.get("instance", ""))
    return found and (found[1] or found[2])


def _text(labels: Mapping[str, str], name: str) -> str | None:
    text = labels.get(name)
    return (one_line(text, 253) or None) if text else None


def _first(labels: Mapping[str, str], *names: str) -> str | None:
    """The first of these labels that holds more than a placeholder."""
    for name in names:
        if (text := _text(labels, name)) and not _BLANK.fullmatch(text):
            return text
    return None


def _whole(text: str | None) -> int | None:
    """A small whole number. AMD writes 4294967295 for none."""
    return int(text) if text and len(text) <= 5 and text.isdecimal() and int(text) < 65535 else None


def first_host(labels: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    for name in names:
        text = labels.get(name, "").strip()
        if text.count(":") == 1:
            text = text.partition(":")[0]
        if _HOST_NAME.fullmatch(text):
            return text
    return None


def _host(labels: Mapping[str, str]) -> str | None:
    host = first_host(labels, _HOST)
    if host is None or host == labels.get("pod") or _EXPORTER.search(host):
        return first_host(labels, NODE_LABELS) or host
    return host


def _part(labels: Mapping[str, str], instance: int | None) -> str:
    if instance is not None:
        return f"instance {instance}"
    partition = _whole(labels.get("gpu_partition_id"))
    return f"partition {partition}" if partition else ""


def _pod(labels: Mapping[str, str], name: str, *namespaces: str) -> Job | None:
    pod = _text(labels, name)
    if not pod:
        return None
    namespace = next(filter(None, (_text(labels, name) for name in namespaces)), None)
    return Job(f"{namespace}/{pod}" if namespace else pod, team=namespace)


def _batch_job(labels: Mapping[str, str], names: list[str]) -> Job | None:
    """dcgm-exporter copies a whole line of a job's file, and some prologs write the user's id after the job's."""
    job = next((text for name in names if (text := _first(labels, name)) not in (None, *_NO_JOB)), None)
    if job and (pair := re.fullmatch(r"(\d+) (\d+)", job)):
        return Job(pair[1], user=pair[2])
    return Job(job, user=_first(labels, *_USER)) if job else None


def _in_own_pod(labels: Mapping[str, str]) -> bool:
    """Whether `pod` is plainly the exporter: by its name, or as a pod of the DaemonSet that Prometheus scraped."""
    pod = labels.get("pod", "")
    if _EXPORTER.search(pod):
        return True
    daemon_set, generated = _POD_SUFFIX.subn("", pod)
    return bool(generated) and (
        daemon_set in (labels.get("service"), labels.get("job", "").rpartition("/")[2])
        or pod in (labels.get(name) for name in _HOST)
    )
