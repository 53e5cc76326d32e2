# For hosts whose idle GPUs stay in the fabric state In Progress by design, as with Fabric Manager's FABRIC_MODE=1.
# They are still taken out when registration fails or the fabric reports a fault. List this after `builtin`.
# `policy lint` warns that the first entry narrows a built-in rule. That is its purpose.
version: 1
rules:
  - name: nvlink-fabric-unhealthy
    exclude: &shared-fabric {nodes: "vmhost[01-16]"}

  - name: shared-fabric-unhealthy
    summary: not a sound member of the NVLink fabric
    match: *shared-fabric
    when: fabric_unhealthy and not default(fabric_waiting, 0)
    for: 10m
    severity: ticket
    action: cordon
    runbook: Read the Fabric section of nvidia-smi -q, and Fabric Manager's log.
