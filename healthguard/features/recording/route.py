"""Attaches the recorder to the controller, if the configuration has `record`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client.core import Metric

from healthguard.controller.controller import Controller
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.recording.files import RotatingFiles
from healthguard.features.recording.recorder import InputRecorder
from healthguard.features.recording.writer import RecordingWriter


class RecordingFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self._cluster = controller.core.options.planner.cluster
        self._writer: RecordingWriter | None = None
        if setup.config and (record := setup.config.file.record):
            self._writer = RecordingWriter(RotatingFiles(record.folder, record.max_size, record.max_age), self._cluster)
            controller.observer = InputRecorder(controller.core, self._writer, controller.job_reconcilers)

    def tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        return {"recording": self._write} if self._writer else {}

    async def _write(self) -> None:
        """Keeps the writer's thread running until the controller stops."""
        assert self._writer
        self._writer.start()
        try:
            await asyncio.Event().wait()
        finally:
            self._writer.tick(self.controller.clock(), every=0)
            self._writer.stop()

    def collect(self) -> Iterator[Metric]:
        writer = self._writer
        written, dropped, size = (writer.written, writer.dropped, writer.files.size) if writer else (0, 0, 0)
        yield self.metrics.counter("recording_written", "Lines written to the recording.", written)
        yield self.metrics.counter("recording_dropped", "Lines that a full or slow disk kept out of it.", dropped)
        yield self.metrics.gauge("recording_bytes", "The size of its files.", size)


FEATURE = RecordingFeature
