# The built-in rules on wasted GPUs and blind spots.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: driver-hung opens a ticket after two minutes
    nodes: [{signals: {driver_hung: 0 1}}]
    expect:
      - {at: 3m, findings: [{rule: driver-hung, severity: ticket, action: none}]}

  - name: driver-hung allows a short stall
    nodes: [{signals: {driver_hung: 0 1x2m 0}}]
    expect:
      - {at: 5m, quiet: driver-hung, findings: []}

  - name: left-behind cordons until the GPU is clean, and goes by the epilog's flag alone
    nodes: [{gpus: [{signals: {memory_used: 40Gi, left_behind: 0x2m 1x2m 0}}]}]
    expect:
      - {at: 1m, quiet: left-behind}
      - {at: 2m, findings: [{rule: left-behind, severity: ticket}], actions: {gpu01: cordon}}
      - {at: 5m, findings: [], actions: {}}

  - name: leftover-memory steers work away ten minutes after the job has ended
    nodes: [{gpus: [{signals: {memory_used: 2.1Gi}}]}]
    jobs: [{id: "4711", until: 2m}]
    expect:
      - {at: 11m, quiet: leftover-memory}
      - {at: 12m, findings: [{rule: leftover-memory, severity: ticket}], actions: {gpu01: avoid}}

  - name: leftover-memory allows the driver's own memory, a job's, and a GPU whose jobs are unknown
    nodes:
      - {name: gpu01, gpus: [{index: 0, signals: {memory_used: 2Gi}}, {index: 1, signals: {memory_used: 70Gi}}]}
      - {name: gpu02, jobs_known: false, gpus: [{signals: {memory_used: 70Gi}}]}
    jobs: [{id: "4711", nodes: gpu01, gpus: 1}]
    expect:
      - {at: 12m, quiet: leftover-memory, findings: []}

  - name: leftover-memory allows the operating system's pages where the GPU is a NUMA node, and only there
    nodes:
      - gpus:
          - {index: 0, signals: {memory_used: 6Gi, memory_is_numa: 1}}
          - {index: 1, signals: {memory_used: 6Gi, memory_is_numa: 0}}
    jobs: []
    expect:
      - {at: 12m, findings: [{rule: leftover-memory, gpu: 1}]}

  - name: stranded-allocation opens a ticket after two idle hours
    step: 4m
    settings: &slow {interval: 4m}
    nodes: [{gpus: [{signals: {util: 0.0095}}]}]
    jobs: [{id: "4711", team: vision}]
    expect:
      - {at: 116m, quiet: stranded-allocation}
      - {at: 2h, findings: [{rule: stranded-allocation, job: "4711", severity: ticket, action: none}]}

  - name: stranded-allocation ignores light work, a standby, a free GPU and a change of hands
    step: 4m
    settings: *slow
    nodes: [{gpus: [{index: 0, signals: {util: 0.01}}, {index: 1-3, signals: {util: 0}}]}]
    jobs:
      - {id: light, gpus: 0}
      - {id: spare, gpus: 1, standby: true}
      - {id: first, gpus: 3, until: 1h}
      - {id: second, gpus: 3, from: 1h}
    expect:
      - {at: 132m, quiet: stranded-allocation}

  - name: stranded-allocation finds a batch job or a notebook in two hours, whatever memory it holds
    step: 4m
    settings: *slow
    nodes: [{gpus: [{index: 0-5, signals: {util: 0, memory_used: 60Gi}}]}]
    jobs:
      - {id: "4711_3", gpus: 0}
      - {id: ml/bert, workload: batch, gpus: 1}
      - {id: ml/jupyter-ada, gpus: 2}
      - {id: "4712", name: vllm-70b, gpus: 3}
      - {id: notebooks/chat-0, gpus: 4}
      - {id: ml/chat, workload: server, gpus: 5}
    expect:
      - {at: 2h, findings: [{rule: stranded-allocation, gpu: 0-2}]}

  - name: stranded-allocation keeps one ticket for a notebook that is only touched, and clears it on real work
    step: 4m
    settings: *slow
    nodes: [{gpus: [{signals: {util: 0x128m 0.02 0x160m 0.6, memory_used: 1Gi}}]}]
    jobs: [{id: notebook}]
    rules: stranded-allocation
    expect:
      - {at: 280m, findings: [{rule: stranded-allocation, opened: 2h}]}
      - {at: 308m, findings: []}

  - name: stranded-allocation lets servers have a quiet night, and finds within a day what may be one
    step: 20m
    settings: {interval: 20m, stale_after: 1h}
    nodes:
      - gpus:
          - {index: 0-3, signals: {util: 0, memory_used: 24Gi}}
          - {index: 0, signals: {util: 0.4 0x18h 0.3x1h 0}}
          - {index: 1, signals: {util: 0x12h 0.002 0}}
          - {index: 3, signals: {util: 0x25h 0.002 0}}
          - {index: 4-5, signals: {util: 0x5h 0.05 0x15h 0.05 0, memory_used: 600Mi}}
    jobs:
      - {id: quiet-night, gpus: 0}
      - {id: one-request, gpus: 1}
      - {id: starts-on-an-idle-gpu, gpus: 2, from: 12h}
      - {id: forgotten, gpus: 3}
      - {id: small-model, workload: server, gpus: 4}
      - {id: ml/ranker-7d9c6b5f4d-x2k8p, gpus: 5}
    rules: stranded-allocation
    expect:
      - {at: 22h40m, quiet: stranded-allocation}
      - {at: 24h, findings: [{rule: stranded-allocation, gpu: 3}]}
      - {at: 25h20m, findings: []}

  - name: silent-telemetry opens a ticket ten minutes after the values went stale
    nodes: [{reporting: 1 0x20m 1, gpus: [{signals: {temperature: 50}}]}]
    expect:
      - {at: 14m, quiet: silent-telemetry}
      - {at: 15m, findings: [{rule: silent-telemetry, severity: ticket, action: none}]}
      - {at: 22m, findings: []}

  - name: silent-telemetry outlasts a roll-out
    nodes: [{reporting: 1 0x14m 1, gpus: [{signals: {temperature: 50}}]}]
    expect:
      - {at: 17m, quiet: silent-telemetry, findings: []}
