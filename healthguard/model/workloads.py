"""Whether a job is a server, which may wait hours for a request, or a batch job or notebook, which should not idle."""

import re

from healthguard.model.report import Job


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_SERVING = _words("serve|serving|predictor|vllm|sglang|tritonserver|torchserve|tgi|ollama|nim")
_NOTEBOOK = _words("jupyter(?:lab|hub)?|notebooks?|vscode|code-server|rstudio")
_TRAINING = _words("(?:pre)?train(?:er|ing)?|fine-?tun(?:e|ing)")
_SLURM_ID = re.compile(r"(?:[\w-]+:)?\d+(?:[_+]\d+)?(?:@.+)?")
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
"""Kubernetes makes the ends of names from these characters."""
_DEPLOYMENT_POD = re.compile(rf".+-(?!\d+-){_RANDOM}{{8,10}}-{_RANDOM}{{5}}")
"""The middle part is a hash. For a CronJob it is a number."""


def is_server(job: Job) -> bool | None:
    """None if it may be either. The namespace says nothing: servers and notebooks share them."""
    names = f"{job.id.rpartition('/')[2]} {job.name or ''}"
    serves = bool(_SERVING.search(names))
    if job.workload == "batch" or _NOTEBOOK.search(names) or (not job.workload and _SLURM_ID.fullmatch(job.id)):
        return None if serves else False
    if job.workload == "server" or serves or _DEPLOYMENT_POD.fullmatch(job.id):
        return True
    return False if _TRAINING.search(names) else None
