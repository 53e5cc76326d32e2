version: 1
tests:
  - name: a node that has had seven GPUs from the start gets a ticket, and stays in service
    nodes:
      - {name: "gpu[01-04]", gpus: [{index: 0-7, model: NVIDIA A100, signals: {temperature: 45}}]}
      - {name: gpu05, gpus: [{index: 0-6, model: NVIDIA A100, signals: {temperature: 45}}]}
    expect:
      - {at: 9m, quiet: gpu-count-low}
      - at: 11m
        findings: [{rule: gpu-count-low, node: gpu05}]
        actions: {}

  - name: smaller servers, other models and nodes that hand GPUs to VMs are not short
    nodes:
      - {name: "gpu[01-12]", gpus: [{index: 0-7, model: NVIDIA A100, signals: {temperature: 45}}]}
      - {name: four, gpus: [{index: 0-3, model: NVIDIA A100, signals: {temperature: 45}}]}
      - {name: "six[1-2]", gpus: [{index: 0-5, model: NVIDIA A100, signals: {temperature: 45}}]}
      - {name: other, gpus: [{index: 0-6, model: NVIDIA L4, signals: {temperature: 45}}]}
      - name: vms
        labels: {nvidia.com/gpu.workload.config: vm-passthrough}
        gpus: [{index: 0-6, model: NVIDIA A100, signals: {temperature: 45}}]
    expect:
      - {at: 12m, quiet: gpu-count-low}

  - name: a label says how many GPUs a node should have
    nodes:
      - labels: {nvidia.com/gpu.count: "8"}
        gpus: [{index: 0-5, signals: {temperature: 45}}]
    expect:
      - {at: 11m, findings: [{rule: gpu-count-low}]}

  - name: a GPU that was listed before is missing, and no second finding counts it
    nodes:
      - {name: "gpu[01-05]", gpus: [{index: 0-7, signals: {temperature: 45}}]}
      - {name: gpu05, gpus: [{index: 2, listed: 1x2m 0}]}
    expect:
      - {at: 15m, findings: [{rule: gpu-missing, node: gpu05, gpu: 2}]}

  - name: a node goes out while its scheduler would hand out a GPU that is not there
    nodes:
      - {name: "gpu[01-02]", capacity: 4, gpus: [{index: 0-3, signals: {temperature: 45}}]}
      - {name: gpu02, gpus: [{index: 3, listed: 0x15m 1}]}
    expect:
      - {at: 9m, quiet: absent-gpu-offered}
      - at: 11m
        findings: [{rule: absent-gpu-offered, node: gpu02}]
        actions: {gpu02: cordon}
      - {at: 26m, findings: [], actions: {}}

  - name: a source that lists only some GPUs on every node takes none out
    nodes:
      - {name: "gpu[01-03]", capacity: 8, gpus: [{index: 0-5, signals: {temperature: 45}}]}
    expect:
      - {at: 12m, quiet: [absent-gpu-offered, gpu-count-low]}

  - name: the device plug-in withholds a GPU that is there
    nodes:
      - {name: gpu01, capacity: 8, allocatable: 7, gpus: [{index: 0-7, signals: {temperature: 45}}]}
      - {name: gpu02, capacity: 8, allocatable: 8, gpus: [{index: 0-7, signals: {temperature: 45}}]}
    expect:
      - {at: 14m, quiet: gpu-not-allocatable}
      - {at: 16m, findings: [{rule: gpu-not-allocatable, node: gpu01}], actions: {}}

  - name: a port that similar nodes have up is down, or not there, from the start
    nodes:
      - {name: "gpu[01-05]", ports: [{name: [ib0, ib1, ib2], signals: {up: 1}}]}
      - {name: "gpu[01-04]", ports: [{name: ib3, signals: {up: 1}}]}
      - {name: gpu01, ports: [{name: ib1, signals: {up: 0}}]}
    expect:
      - at: 11m
        findings: [{rule: port-down, node: gpu01, port: ib1}, {rule: port-count-low, node: gpu05}]

  - name: ports that several similar nodes lack, or have no cable in, are no fault
    nodes:
      - {name: "gpu[01-08]", ports: [{name: [ib0, ib1, ib2], signals: {up: 1}}]}
      - {name: "gpu[01-06]", ports: [{name: ib3, signals: {up: 1}}]}
      - {name: "gpu[01-02]", ports: [{name: ib1, signals: {up: 0}}]}
    expect:
      - {at: 12m, quiet: [port-down, port-count-low]}

  - name: a port flaps without a counter of its own, and clears when it has stopped
    step: 2m
    nodes:
      - ports:
          - {name: ib0, signals: {up: 1 0 1 0 1 1 1 0 1}}
          - {name: ib1, signals: {up: 1 0 1 0 1, link_downs: 0 1 1 2}}
    expect:
      - {at: 12m, quiet: port-flapping}
      - {at: 15m, findings: [{rule: port-flapping, port: ib0}]}
      - {at: 130m, findings: []}
