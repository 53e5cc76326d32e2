"""The pods that have GPUs or wait for them, and which nodes have changed since the last report. No I/O."""

from collections import Counter

from msgspec import Struct

from healthguard.adapters.schedulers.kubernetes.pods import JobLabels, Pod, job_of
from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.report import Job

UNBOUND = ""
"""The node name of a pod that is not yet bound to a node."""


class GpuPod(Struct, frozen=True, gc=False):
    uid: str
    node: str
    job: Job
    plugin_gpus: int
    namespace: str
    claims: tuple[str, ...]


class ClaimedGpus(Struct, frozen=True, gc=False):
    """The GPUs that a pod has, or asks for, through its DRA claims."""

    count: int = 0
    devices: tuple[str, ...] = ()


class PodIndex:
    def __init__(self, labels: JobLabels) -> None:
        self._labels = labels
        self._pods: dict[str, GpuPod] = {}
        self._by_node: dict[str, dict[str, GpuPod]] = {}
        self._claimed: dict[str, ClaimedGpus] = {}
        self.unread: dict[str, GpuPod] = {}
        """By UID: the pods whose claims have yet to be looked up."""
        self.changed: set[str] = set()
        """The nodes whose pods have changed, which may include UNBOUND."""

    def put(self, pod: Pod) -> None:
        uid, node, gpus, claims = pod.metadata.uid, pod.spec.node_name, pod.plugin_gpus, tuple(pod.claims)
        if not (gpus or claims) or (pod.metadata.deletion_timestamp and not node):
            self.remove(uid)
            return
        entry = GpuPod(uid, node, job_of(pod, self._labels), gpus, pod.metadata.namespace, claims)
        known = self._pods.get(uid)
        if entry == known:
            return
        if known is None or (known.node, known.claims) != (node, claims):
            self.remove(uid)
            if claims:
                self.unread[uid] = entry
        self._pods[uid] = self._by_node.setdefault(node, {})[uid] = entry
        self.changed.add(node)

    def remove(self, uid: str) -> None:
        if known := self._pods.pop(uid, None):
            del self._by_node[known.node][uid]
            if not self._by_node[known.node]:
                del self._by_node[known.node]
            self._claimed.pop(uid, None)
            self.unread.pop(uid, None)
            self.changed.add(known.node)

    def keep_only(self, uids: set[str]) -> None:
        for uid in self._pods.keys() - uids:
            self.remove(uid)

    def set_claimed(self, pod: GpuPod, claimed: ClaimedGpus, final: bool) -> None:
        """Stores what was read for a pod of `unread`, unless the pod was deleted or bound in the meantime."""
        if self.unread.get(pod.uid) is pod:
            if final:
                del self.unread[pod.uid]
            if self._claimed.get(pod.uid) != claimed:
                self._claimed[pod.uid] = claimed
                self.changed.add(pod.node)

    def untried(self) -> list[GpuPod]:
        return [pod for uid, pod in self.unread.items() if uid not in self._claimed]

    def nodes(self) -> set[str]:
        return self._by_node.keys() - {UNBOUND}

    def allocations(self, node: str) -> list[Allocation]:
        return [
            Allocation(node=node, job=pod.job, count=count, devices=self._claimed.get(pod.uid, ClaimedGpus()).devices)
            for pod in self._by_node.get(node, {}).values()
            if (count := self._count(pod))
        ]

    def pending_jobs(self) -> list[PendingJob]:
        gpus: Counter[str | None] = Counter()
        jobs: dict[str | None, set[str]] = {}
        for pod in self._by_node.get(UNBOUND, {}).values():
            if count := self._count(pod):
                gpus[pod.job.team] += count
                jobs.setdefault(pod.job.team, set()).add(pod.job.id)
        return [PendingJob(team, gpus[team], len(jobs[team])) for team in sorted(jobs, key=str)]

    def _count(self, pod: GpuPod) -> int:
        """The larger of the two counts, because a DRA driver can serve a device-plugin resource through a claim.

        Each claim of a bound pod counts as one GPU until it has been read.
        """
        claimed = self._claimed.get(pod.uid)
        return max(pod.plugin_gpus, claimed.count if claimed else len(pod.claims) if pod.node else 0)
