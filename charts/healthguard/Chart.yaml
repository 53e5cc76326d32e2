apiVersion: v2
name: healthguard
description: Keeps Kubernetes work off sick GPUs.
type: application
version: 0.1.0
appVersion: 0.1.0
# From 1.30 on, a pod's token names its node, which is how an agent proves where it runs.
kubeVersion: ">=1.30.0-0"
