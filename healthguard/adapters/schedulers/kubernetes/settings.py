"""The `kubernetes` entry under `schedulers`. Importing it loads no HTTP or Kubernetes client."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from healthguard.adapters.schedulers.base import Scheduler
from healthguard.adapters.schedulers.kubernetes.names import (
    DEFAULT_STANDBY_LABEL,
    DEFAULT_TAINT_KEY,
    checked_label_key,
    checked_namespace,
    checked_taint_key,
)
from healthguard.yamlconf.fields import RelativePath, Section
from healthguard.yamlconf.selectors import SelectorSection

LabelKey = Annotated[str, AfterValidator(checked_label_key)]


class KubernetesSettings(Section):
    type: Literal["kubernetes"]
    kubeconfig: RelativePath | None = None
    """By default the pod's service account, then KUBECONFIG."""
    context: str | None = None
    """By default the kubeconfig's current context."""
    taint_key: Annotated[str, AfterValidator(checked_taint_key)] = DEFAULT_TAINT_KEY
    """The key of healthguard's taint. Nothing else may use it."""
    protected_namespaces: list[Annotated[str, AfterValidator(checked_namespace)]] = ["kube-system"]
    """Pods in these namespaces are never evicted."""
    team_label: LabelKey | None = None
    """The pod label that names a job's team. Without it, the team is the namespace."""
    standby_label: LabelKey = DEFAULT_STANDBY_LABEL
    """A pod on which this label is `true` is idle on purpose."""
    match: SelectorSection | None = None
    """The nodes to manage; by default those with GPUs."""

    def build(self, interval: float) -> Scheduler:
        """Loads the credentials, which blocks while an exec plugin runs, and connects to nothing. Raises UserError.

        `interval` caps the pause between attempts to read the nodes.
        """
        from healthguard.adapters.schedulers.kubernetes.api import Api
        from healthguard.adapters.schedulers.kubernetes.credentials import Credentials
        from healthguard.adapters.schedulers.kubernetes.jobs import JobLabels
        from healthguard.adapters.schedulers.kubernetes.scheduler import KubernetesScheduler

        api = Api(Credentials(self.kubeconfig, self.context))
        labels = JobLabels(self.team_label, self.standby_label)
        return KubernetesScheduler(api, self.taint_key, interval, self.protected_namespaces, labels)
