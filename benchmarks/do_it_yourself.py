"""The stack that a site would build by itself, set as fast as is usual: a gauge, a rule, and a webhook that cordons."""

import contextlib
import json
import random
import threading
import time

from benchmarks.rig import CORDON, Bare
from tests.clusters import alertmanager, prometheus
from tests.clusters.processes import Process, free_port, wait_for
from tests.standins.service import Answer, Service

INTERVAL = "1s"


class Gauges(Service):
    """Each node's exporter is a path. It shows an Xid at once, which dcgm-exporter does only at its next collection."""

    def __init__(self):
        self.failed = {}
        super().__init__()

    def accept(self, request):
        code = 79 if request.path[1:] in self.failed else 0
        return Answer(200, f'DCGM_FI_DEV_XID_ERRORS{{gpu="0"}} {code}\n'.encode(), {"Content-Type": "text/plain"})


class Cordoner(Service):
    def __init__(self, cluster):
        self._bare = Bare(cluster)
        super().__init__()

    def accept(self, request):
        for alert in json.loads(request.body)["alerts"]:
            self._bare.patch(alert["labels"]["node"], CORDON)
        return Answer(200)


class Stack:
    def __init__(self, gauges):
        self._gauges = gauges

    def fail(self, names, watch):
        """Each node fails at a random moment of the next second. Returns the seconds from that to its cordon."""

        def show(name):
            self._gauges.failed[name] = time.perf_counter()

        for name in names:
            threading.Timer(random.random(), show, [name]).start()
        return [seen - self._gauges.failed[name] for name, seen in watch.until(names).items()]


@contextlib.contextmanager
def running(folder, cluster, names):
    """Each node can fail once. Prometheus gives each target a phase of its own."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        gauges, cordoner = stack.enter_context(Gauges()), stack.enter_context(Cordoner(cluster))
        router, server = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        rule = {"alert": "FatalXid", "expr": "DCGM_FI_DEV_XID_ERRORS == 79"}
        files = {
            "alertmanager.yml": {
                "route": {"receiver": "cordon", "group_by": ["node"], "group_wait": "0s", "group_interval": INTERVAL},
                "receivers": [{"name": "cordon", "webhook_configs": [{"url": cordoner.url, "send_resolved": False}]}],
            },
            "rules.yml": {"groups": [{"name": "gpus", "interval": INTERVAL, "rules": [rule]}]},
            "prometheus.yml": {
                "rule_files": ["rules.yml"],
                "alerting": {"alertmanagers": [{"static_configs": [{"targets": [router]}]}]},
                "scrape_configs": [
                    prometheus.job(name, gauges.url + name, {"node": name}, interval=INTERVAL) for name in names
                ],
            },
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        for program, name, address, flags in (
            (alertmanager.install(), "alertmanager", router, [f"--storage.path={folder}", "--cluster.listen-address="]),
            (prometheus.install(), "prometheus", server, [f"--storage.tsdb.path={folder}/data"]),
        ):
            flags += [f"--config.file={folder / name}.yml", f"--web.listen-address={address}"]
            flags += [f"--web.external-url=http://{address}"]
            stack.callback(Process([program, *flags], folder / f"{name}.log", cwd=program.parent).kill)
        wait_for(lambda: len({request.path for request in gauges.requests}) == len(names), "the first scrapes", 60)
        yield Stack(gauges)
