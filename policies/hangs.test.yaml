# The built-in rules on jobs that hang or have a slow GPU.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: hung-collective pages when every rank spins at low power, and takes no node out
    nodes:
      - {name: "gpu[01-02]", gpus: [{signals: {util: 0.91, sm_active: 0.049, power: 345, power_limit: 700}}]}
      - {name: gpu03, gpus: [{index: 0-1, signals: {util: 1, sm_active: 0.02, power: 195}}]}
    jobs: [{id: capped, nodes: "gpu[01-02]"}, {id: cap-unknown, nodes: gpu03}]
    expect:
      - {at: 9m, quiet: hung-collective}
      - at: 10m
        findings:
          - {rule: hung-collective, job: capped, node: "gpu[01-02]", severity: page, action: none}
          - {rule: hung-collective, job: cap-unknown}

  - name: hung-collective needs every one of its signs
    nodes:
      - gpus:
          - {index: 0-12, signals: {util: 1, sm_active: 0.02, power: 130, power_limit: 700}}
          - {index: 0, signals: {util: 0.9}}
          - {index: 2, signals: {sm_active: 0.05}}
          - {index: 4-5, signals: {power: 350}}
          - {index: 6-7, signals: {power: 200, power_limit: 300}}
          - {index: 10-11, signals: {sm_active: 0.02x9m 0.8 0.02}}
    jobs:
      - {id: one-rank-not-spinning, gpus: 0-1}
      - {id: one-rank-working, gpus: 2-3}
      - {id: half-its-cap, gpus: 4-5}
      - {id: small-gpus, gpus: 6-7}
      - {id: spare, gpus: 8-9, standby: true}
      - {id: computes-in-between, gpus: 10-11}
      - {id: one-gpu, gpus: 12}
    expect:
      - {at: 15m, quiet: hung-collective, findings: []}

  - name: hung-rank pages after half an hour with one idle rank
    nodes: [{gpus: [{index: 0-3, signals: {util: 0.92, sm_active: 0.049}}, {index: 3, signals: {util: 0.095}}]}]
    jobs: [{id: "4711"}]
    expect:
      - {at: 29m, quiet: hung-rank}
      - {at: 30m, findings: [{rule: hung-rank, job: "4711", action: none}], notifications: [{severity: page}]}

  - name: hung-rank needs every one of its signs
    nodes:
      - name: "gpu[01-05]"
        gpus: [{index: 0-3, signals: {util: 1, sm_active: 0.02}}, {index: 3, signals: {util: 0}}]
      - {name: gpu01, gpus: [{index: 3, signals: {util: 0x25m 1 0}}]}
      - {name: gpu02, gpus: [{index: 3, signals: {util: 0.1}}]}
      - {name: gpu03, gpus: [{index: 0, signals: {sm_active: 0.05}}]}
      - {name: gpu04, gpus: [{index: 0-2, signals: {util: 0.92}}]}
    jobs:
      - {id: writes-a-checkpoint, nodes: gpu01}
      - {id: no-rank-idle, nodes: gpu02}
      - {id: one-rank-working, nodes: gpu03}
      - {id: not-spinning, nodes: gpu04}
      - {id: spare, nodes: gpu05, standby: true}
    expect:
      - {at: 32m, quiet: hung-rank}

  - name: straggler names the GPU that runs 16% slower than its job
    nodes:
      - gpus:
          - {index: 0-3, signals: {util: 0.72, sm_clock: 2000, sm_clock_max: 2000}}
          - {index: 2, signals: {sm_clock: 1680}}
    jobs: [{id: "4711"}]
    expect:
      - {at: 11m, quiet: straggler}
      - {at: 14m, findings: [{rule: straggler, gpu: 2, severity: ticket, action: none}]}

  - name: straggler allows 14%, a GPU with less to do, and the older model in a mixed job
    nodes:
      - {name: "gpu[01-03]", gpus: [{index: 0-3, model: H100, signals: {util: 1, sm_clock: 2000, sm_clock_max: 2000}}]}
      - {name: gpu01, gpus: [{index: 0, signals: {sm_clock: 1720}}, {index: 1, signals: {util: 0.68, sm_clock: 1200}}]}
      - {name: gpu04, gpus: [{index: 0-3, model: A100, signals: {util: 1, sm_clock: 1410, sm_clock_max: 1410}}]}
    jobs: [{id: "4711"}]
    expect:
      - {at: 18m, quiet: straggler, findings: []}

  - name: straggler needs the GPU to be slow for its kind, by its top clock, its node or its model
    nodes:
      - {name: "gpu[01-02]", gpus: [{index: 0-7, model: H100, signals: {util: 1, sm_clock: 2000}}]}
      - {name: gpu01, gpus: [{index: 0, signals: {sm_clock: 1680}}]}
      - {name: gpu03, gpus: [{model: H100, signals: {util: 1, sm_clock: 1680, sm_clock_max: 2000}}]}
      - {name: gpu04, gpus: [{model: H100, signals: {util: 1, sm_clock: 1680, sm_clock_max: 1950}}]}
      - {name: gpu05, gpus: [{model: H100, signals: {util: 1, sm_clock: 1720, sm_clock_max: 2400}}]}
      - {name: gpu06, gpus: [{model: H100, signals: {util: 1, sm_clock: 1510}}]}
      - {name: "gpu[07-09]", gpus: [{index: 0-7, model: H100, signals: {util: 1, sm_clock: 1800}}]}
    jobs: [{id: fast, nodes: "gpu[01-06]"}, {id: power-hungry, nodes: "gpu[07-09]"}]
    expect:
      - {at: 14m, findings: [{rule: straggler, node: "gpu[01,03,06]", gpu: 0}]}

  - name: stalled-steps opens half an hour after the last step
    nodes: &busy [{gpus: [{index: 0-1, signals: {util: 0.9}}]}]
    jobs: [{id: "4711", signals: {steps: 0+100x10}}]
    expect:
      - {at: 39m, quiet: stalled-steps}
      - {at: 41m, findings: [{rule: stalled-steps, job: "4711", severity: ticket, action: none}]}

  - name: stalled-steps watches a job from its first step
    nodes: *busy
    jobs: [{id: "4711", signals: {steps: 0 1}}]
    expect:
      - {at: 32m, findings: [{rule: stalled-steps}]}

  - name: stalled-steps allows a long evaluation, and a long start
    nodes: *busy
    jobs:
      - {id: evaluates, gpus: 0, signals: {steps: 0+100x10 1000x27m 1001+1x10}}
      - {id: compiles, gpus: 1, signals: {steps: 0}}
    expect:
      - {at: 45m, quiet: stalled-steps, findings: []}
