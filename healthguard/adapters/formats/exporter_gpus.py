"""Turns one host's series into its report, with one entry for each physical GPU.

A GPU can have many series of one metric: one for each job, slice and Xid code. The newest is used, and among equally
new ones the highest. So nothing is counted twice, and the order of the input does not matter.
"""

from collections.abc import Container, Sequence

from healthguard.adapters.formats.exporter_labels import GpuLabels
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.model.report import Gpu, Job, MigSlice, Report, Signals
from healthguard.model.signals import Scope, Signal, Unit
from healthguard.model.text import one_line
from healthguard.vendors.metrics import INDEX, LAST_XID, UNKNOWN, Split
from healthguard.vendors.nvidia.metrics import RECENT_XIDS, UTIL_PERCENT, UTIL_RATIO, XID_COUNTS

Series = SampleGroup[GpuLabels]

_XID_COUNT = Signal("xid_count", Scope.GPU, Unit.COUNTER)
_VERDICTS = ("vendor_unhealthy", "vendor_warning")


def host_report(
    node: str,
    series: Sequence[Series],
    table: MetricTable,
    source: str,
    declared: Container[str] = (),
    own_pods: Container[str] = (),
) -> Report:
    """`declared` holds the metrics that are enabled, even without series.

    `own_pods` holds the exporters' own pods, as `namespace/pod`.
    """
    series = _with_true_util(series)
    xid_metric = next((name for name in XID_COUNTS if name in declared or any(name in s.values for s in series)), None)
    # If Prometheus renames the workload's label to `exported_pod`, then `pod` is always the exporter's pod.
    renaming = {one.labels.target for one in series if one.labels.renamed}
    gpus = [_gpu(members, table, xid_metric, renaming, own_pods) for members in by_gpu(series)]
    if any(gpu.jobs for gpu in gpus) or any(one.labels.says_free for one in series):
        for gpu in gpus:
            gpu.jobs = gpu.jobs or []
    gpus.sort(key=lambda gpu: (gpu.index is None, gpu.index, gpu.pci or "", gpu.uuid or ""))
    driver = next((one.labels.driver for one in series if one.labels.driver), None)
    return Report(node, source=source, versions={"driver": driver} if driver else {}, gpus=gpus, omits_free=True)


def _with_true_util(series: Sequence[Series]) -> Sequence[Series]:
    """Some releases export a percentage under the ratio's name. One value above 1 shows that for the whole host."""
    if not any(2 <= one.values.get(UTIL_RATIO, 0) <= 100 for one in series):
        return series
    return [
        one._replace(values={UTIL_PERCENT if name == UTIL_RATIO else name: raw for name, raw in one.values.items()})
        for one in series
    ]


def by_gpu(series: Sequence[Series]) -> list[list[Series]]:
    """Groups the series by GPU. One without a UUID, or from a later partition, joins the GPU that it belongs to."""
    gpus: dict[object, list[Series]] = {}
    strays = []
    for one in series:
        labels = one.labels
        if labels.gpu.uuid and not labels.is_partition:
            gpus.setdefault(labels.gpu.uuid, []).append(one)
        else:
            strays.append(one)
    for one in sorted(strays, key=lambda one: (bool(one.labels.part), one.labels.gpu.index or 0)):
        labels = one.labels
        known = {key: members[0].labels for key, members in gpus.items() if members[0].labels.vendor == labels.vendor}
        key = _parent(labels, known) if labels.is_partition else _same_slot(labels, known)
        gpus.setdefault(key or (labels.vendor, labels.gpu), []).append(one)
    return list(gpus.values())


def _same_slot(labels: GpuLabels, known: dict[object, GpuLabels]) -> object:
    gpu = labels.gpu
    for key, other in known.items():
        if gpu.pci and other.gpu.pci:
            if gpu.pci == other.gpu.pci:
                return key
        elif gpu.index is not None and gpu.index == other.gpu.index:
            return key
    return None


def _parent(labels: GpuLabels, known: dict[object, GpuLabels]) -> object:
    """The GPU of a partition. Partitions are numbered upwards from the GPU's own index, and share its serial number."""
    below = {
        key: other.gpu.index or 0
        for key, other in known.items()
        if labels.gpu.serial in (None, other.gpu.serial) and (other.gpu.index or 0) <= (labels.gpu.index or 0)
    }
    return max(below, key=below.__getitem__, default=None)


def _gpu(
    series: list[Series],
    table: MetricTable,
    xid_metric: str | None,
    renaming: set[str | None],
    own_pods: Container[str],
) -> Gpu:
    identity = series[0].labels.gpu
    gpu = Gpu(identity.uuid, identity.index, identity.pci, identity.model, identity.serial)
    jobs: dict[str, Job] = {}
    for labels, _, _ in series:
        if labels.gpu != identity:
            gpu.index = labels.gpu.index if gpu.index is None else gpu.index
            gpu.pci = gpu.pci or labels.gpu.pci
            gpu.model = gpu.model or labels.gpu.model
            gpu.serial = gpu.serial or labels.gpu.serial
        for job in labels.jobs:
            jobs[job.id] = job
        if (pod := labels.plain_pod) and labels.target not in renaming and pod.id not in own_pods:
            jobs[pod.id] = pod
    if jobs:
        gpu.jobs = [jobs[name] for name in sorted(jobs)]
    if instances := {one.labels.instance for one in series if one.labels.instance is not None}:
        gpu.mig = list(map(MigSlice, sorted(instances)))
    signals = table.signals(_readings(series, table), gpu.model)
    if (index := signals.pop(INDEX, None)) is not None and gpu.index is None:
        gpu.index = int(index)
    if LAST_XID in signals:
        gpu.last_xid = int(signals.pop(LAST_XID))
    gpu.signals = Signals(signals)
    if verdicts := list(filter(signals.get, _VERDICTS)):
        gpu.notes = {name: note for name in verdicts if (note := _watches_behind(name, series, table))} or None
    if xid_metric:
        gpu.xid_counts = _xid_counts(series, xid_metric)
    if gpu.xid_counts:
        gpu.recent_xids = [code for code, count in (_xid_counts(series, RECENT_XIDS) or {}).items() if count] or None
    return gpu


def _watches_behind(signal: str, series: list[Series], table: MetricTable) -> str:
    """The health watches of DCGM that set this signal."""
    results = (one for one in series if table.signals(_readings([one], table), None).get(signal))
    return one_line(", ".join(sorted({one.labels.watch for one in results if one.labels.watch})), 200)


def _readings(series: list[Series], table: MetricTable) -> dict[int, float]:
    """The GPU's reading for each of the table's rows."""
    scrapes: dict[tuple[float, str], dict[int, float]] = {}
    for labels, time, values in series:
        table.read(values, labels.vendor, labels.variant, scrapes.setdefault((time, labels.part), {}))
    parts: dict[str, dict[int, float]] = {}
    for (_, part), readings in sorted(scrapes.items()):
        parts[part] = parts[part] | readings if part in parts else readings
    whole = parts.pop("", {})
    if not parts:
        return whole
    return {
        position: _joined(
            table.rows[position].split,
            whole.get(position),
            [readings[position] for readings in parts.values() if position in readings],
        )
        for position in set(whole).union(*parts.values())
    }


def _joined(split: Split, whole: float | None, slices: list[float]) -> float:
    """One reading from those of a GPU's slices."""
    if split is Split.HIGHEST:
        return max(slices if whole is None else [whole, *slices])
    if split is Split.PARTITIONS:
        return sum(slices, whole or 0.0)
    if split is Split.INSTANCES and slices and whole in (None, UNKNOWN):
        return sum(slices)
    return UNKNOWN if whole is None or split is Split.NEVER else whole


def _xid_counts(series: list[Series], metric: str) -> dict[int, float] | None:
    """None if a count is blank. Leaving that count out would look like a reset, and its return like a new fault."""
    newest: dict[int, tuple[float, float]] = {}
    for labels, time, values in series:
        if labels.xid and metric in values:
            sample = time, values[metric] if _XID_COUNT.accepts(values[metric]) else UNKNOWN
            newest[labels.xid] = max(sample, newest.get(labels.xid, sample))
    counts = {code: count for code, (_, count) in sorted(newest.items())}
    return None if UNKNOWN in counts.values() else counts
