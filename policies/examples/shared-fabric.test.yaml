version: 1
policies: [builtin, shared-fabric.yaml]
settings: {interval: 1m}
tests:
  - name: a host may wait for ever, and another node may not
    nodes: [{name: "vmhost01,gpu01", gpus: [{signals: {fabric_waiting: 1}}]}]
    expect:
      - {at: 9m, quiet: nvlink-fabric-unhealthy}
      - at: 30m
        quiet: shared-fabric-unhealthy
        findings: [{rule: nvlink-fabric-unhealthy, node: gpu01}]
        actions: {gpu01: cordon}

  - name: a real fault takes a host out, and it returns when it is idle again
    nodes: [{name: vmhost01, gpus: [{signals: {fabric_waiting: 1x2m 0x13m 1, fabric_unhealthy: _x2m 1x13m _}}]}]
    expect:
      - {at: 12m, findings: [{rule: shared-fabric-unhealthy}], actions: {vmhost01: cordon}}
      - {at: 25m, findings: [], actions: {}}
