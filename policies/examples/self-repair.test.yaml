version: 1
policies: [builtin, self-repair.yaml]
settings: {interval: 1m}
tests:
  - name: a fatal Xid and a lost GPU evict their nodes
    settings: {max_out: 2}
    nodes:
      - {name: "gpu[01-03]", gpus: [{signals: {lost: 0}}]}
      - {name: gpu02, gpus: [{signals: {lost: 0x2m 1}}]}
    events:
      - {at: 0, node: gpu03, gpu: 0, xid: 45}
      - {at: 2m, node: gpu01, gpu: 0, xid: 79}
    expect:
      - {at: 1m, quiet: [fatal-xid, gpu-lost], actions: {}}
      - at: 2m
        findings: [{rule: fatal-xid, node: gpu01}, {rule: gpu-lost, node: gpu02}]
        actions: {"gpu[01-02]": evict}

  - name: an uncorrectable error evicts
    nodes: [{gpus: [{signals: {ecc_uncorrectable: 0 1}}]}]
    expect:
      - {at: 0, quiet: uncorrectable-ecc}
      - {at: 1m, findings: [{rule: uncorrectable-ecc, action: evict}], actions: {gpu01: evict}}

  - name: a call for a reset ends no work
    nodes: [{gpus: [{signals: {reset_required: 0 1}}]}]
    jobs: [{id: "4711"}]
    expect:
      - {at: 0, quiet: reset-required}
      - {at: 5m, findings: [{rule: reset-required}], actions: {gpu01: cordon}}
