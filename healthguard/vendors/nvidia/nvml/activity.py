"""Measures how busy the parts of a GPU are, with NVML's GPU Performance Monitoring (GPM). It needs Hopper or newer."""

from typing import Any

import pynvml

from healthguard.vendors.nvidia.nvml.calls import NvmlCalls

WINDOW = 0.2
"""Seconds between the samples. NVML wants more than 0.1."""

_METRICS = {1: "util", 2: "sm_active", 3: "sm_occupancy", 5: "tensor_active", 10: "dram_active"}


class GpmSamples:
    """The constructor takes the first samples. `finish` takes the second ones and frees both, so it must be called."""

    def __init__(self, handle: object, instances: list[int] | None) -> None:
        self._call, self._handle = NvmlCalls(), handle
        self._buffers: list[Any] = []
        support = self._call("GpmQueryDeviceSupport", handle)
        parts: list[int | None] = [None] if instances is None else [*dict.fromkeys(instances)]
        self._first = {part: self._sample(part) for part in parts} if support and support.isSupportedDevice else {}

    @property
    def started(self) -> bool:
        return any(self._first.values())

    def finish(self) -> dict[str, float]:
        """Under MIG each signal is that of the busiest instance, and unknown unless all of them answer."""
        parts = [self._measure(part, first) for part, first in self._first.items()]
        for buffer in self._buffers:
            NvmlCalls()("GpmSampleFree", buffer)
        return {
            name: max(part[name] for part in parts)
            for name in _METRICS.values()
            if parts and all(name in part for part in parts)
        }

    def _sample(self, instance: int | None) -> Any:
        buffer = self._call("GpmSampleAlloc")
        if buffer is None:
            return None
        self._buffers.append(buffer)
        if instance is None:
            return self._call("GpmSampleGet", self._handle, buffer)
        return self._call("GpmMigSampleGet", self._handle, instance, buffer)

    def _measure(self, instance: int | None, first: Any) -> dict[str, float]:
        if not first or not (second := self._sample(instance)):
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
        request.sample1, request.sample2 = first, second
        metrics = request.metrics[: len(_METRICS)]
        for metric, number in zip(metrics, _METRICS, strict=True):
            metric.metricId = number
        if self._call("GpmMetricsGet", request) is None:
            return {}
        return {
            _METRICS[metric.metricId]: min(metric.value / 100, 1.0)
            for metric in metrics
            if not metric.nvmlReturn and 0 <= metric.value < 110
        }
