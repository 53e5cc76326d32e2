version: 1
policies: [builtin, site.yaml]
settings: {interval: 1m}
tests:
  - name: one context-switch timeout is fatal here
    events: [{at: 0, gpu: 0, xid: 45}, {at: 1m, gpu: 0, xid: 109}]
    expect:
      - {at: 0, quiet: fatal-xid}
      - {at: 1m, findings: [{rule: fatal-xid}], actions: {gpu01: cordon}, notifications: [{severity: page}]}

  - name: over 500 corrected errors in an hour steer work away
    nodes: [{gpus: [{signals: {ecc_correctable: 0+100x5 501}}]}]
    expect:
      - {at: 5m, quiet: correctable-ecc-rate}
      - {at: 6m, findings: [{rule: correctable-ecc-rate}], actions: {gpu01: avoid}}

  - name: an allocation is stranded after one hour
    nodes: [{gpus: [{signals: {util: 0}}]}]
    jobs: [{id: "4711"}]
    expect:
      - {at: 59m, quiet: stranded-allocation}
      - {at: 1h, findings: [{rule: stranded-allocation}]}

  - name: pcie-replays is a dry run, on H100s only
    rules: pcie-replays
    nodes:
      - {name: gpu01, gpus: [{model: NVIDIA H100 80GB HBM3, signals: {pcie_replays: 0+660x30}}]}
      - {name: gpu02, gpus: [{model: NVIDIA H100 80GB HBM3, signals: {pcie_replays: 0+540x30}}]}
      - {name: gpu03, gpus: [{model: NVIDIA A100-SXM4-80GB, signals: {pcie_replays: 0+6000x30}}]}
    expect:
      - {at: 10m, quiet: pcie-replays}
      - {at: 25m, findings: [{rule: pcie-replays, node: gpu01, dry_run: true}], actions: {}}

  - name: a node without scratch is out until it is mounted, unless it is excluded or the check cannot tell
    nodes:
      - {name: "gpu[004-005]", signals: {check.scratch: 2x5m 0}}
      - {name: gpu006, signals: {check.scratch: 3}}
    expect:
      - {at: 1m, quiet: scratch-not-mounted}
      - {at: 2m, findings: [{rule: scratch-not-mounted, node: gpu005}], actions: {gpu005: cordon}}
      - {at: 15m, findings: [], actions: {}}
