# The built-in rules on jobs that leak, slow down or use their GPUs badly.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: memory-creep finds a steady leak that fills the GPU within a day
    step: 2m
    settings: &slow {interval: 2m}
    nodes: [{gpus: [{signals: {memory_total: 80Gi, memory_used: 76Gi+6.3e6x2h}}]}]
    expect:
      - {at: 50m, quiet: memory-creep}
      - {at: 60m, findings: [{rule: memory-creep, severity: ticket, action: none}]}

  - name: memory-creep allows slow growth, room for over a day, a step at the start and a levelling off
    step: 2m
    settings: *slow
    nodes:
      - gpus:
          - {index: 0-3, signals: {memory_total: 80Gi}}
          - {index: 0, signals: {memory_used: 77Gi+5.7e6x2h}}
          - {index: 1, signals: {memory_used: 60Gi+26e6x2h}}
          - {index: 2, signals: {memory_used: 1Gix20m 76Gi}}
          - {index: 3, signals: {memory_used: 60Gi+1Gix20m 70Gi+256Mix20m 72.5Gi+64Mix20m}}
    expect:
      - {at: 80m, quiet: memory-creep, findings: []}

  - name: memory-creep finds a leak that comes in lumps
    step: 4m
    settings: &slower {interval: 4m}
    nodes:
      - gpus:
          - signals:
              memory_total: 80Gi
              memory_used: 70Gix24m 70.5Gix24m 71Gix24m 71.5Gix24m 72Gix24m 72.5Gix24m 73Gix24m 73.5Gix24m
    expect:
      - {at: 150m, findings: [{rule: memory-creep}]}

  - name: slowing-steps opens when even the fastest step is much slower than usual
    step: 4m
    settings: *slower
    nodes: &busy [{gpus: [{index: 0-1, signals: {util: 0.9}}]}]
    jobs: [{id: "4711", signals: {step_time: 1x2h 1.38}}]
    expect:
      - {at: 136m, quiet: slowing-steps}
      - {at: 144m, findings: [{rule: slowing-steps, job: "4711", severity: ticket, action: none}]}

  - name: slowing-steps allows a quarter, and the long step around a checkpoint
    step: 4m
    settings: *slower
    nodes: *busy
    jobs:
      - {id: a-little-slower, gpus: 0, signals: {step_time: 1x2h 1.28}}
      - {id: checkpoints, gpus: 1, signals: {step_time: 1x2h 30 1 30 1 30 1}}
    expect:
      - {at: 160m, quiet: slowing-steps, findings: []}

  - name: overdue-checkpoint opens after four hours, also for a job that resumed from an old checkpoint
    step: 5m
    settings: &slowest {interval: 5m, stale_after: 15m}
    nodes: *busy
    jobs:
      - {id: new, gpus: 0, signals: {checkpoint_age: 0+300x5h}}
      - {id: resumed, gpus: 1, signals: {checkpoint_age: 90000+300x5h}}
    expect:
      - {at: 4h5m, quiet: overdue-checkpoint}
      - at: 4h10m
        findings:
          - {rule: overdue-checkpoint, job: new, severity: ticket, action: none}
          - {rule: overdue-checkpoint, job: resumed}

  - name: overdue-checkpoint allows a checkpoint every four hours
    step: 5m
    settings: *slowest
    nodes: *busy
    jobs: [{id: "4711", signals: {checkpoint_age: 0x1h 0+300x48 0+300x1h}}]
    expect:
      - {at: 5h15m, quiet: overdue-checkpoint, findings: []}

  - name: starved notes a job whose GPUs are a little busy, and tells nobody
    nodes:
      - gpus: [{index: 0, signals: {util: 0.29, sm_active: 0.19}}, {index: 1, signals: {util: 0.011, sm_active: 0}}]
    jobs: &two [{id: a, gpus: 0}, {id: b, gpus: 1}]
    expect:
      - {at: 30m, quiet: starved}
      - {at: 35m, findings: [{rule: starved, job: a, severity: info}, {rule: starved, job: b}], notifications: []}

  - name: starved needs no more than util
    nodes: [{gpus: [{index: 0, signals: {util: 0.29}}, {index: 1, signals: {util: 0.31}}]}]
    jobs: *two
    expect:
      - {at: 35m, findings: [{rule: starved, job: a}]}

  - name: starved leaves out busier jobs, and those that do nothing
    nodes:
      - gpus:
          - {index: 0, signals: {util: 0.31, sm_active: 0.1}}
          - {index: 1, signals: {util: 0.25, sm_active: 0.21}}
          - {index: 2, signals: {util: 0.0095, sm_active: 0}}
    jobs: [{id: a, gpus: 0}, {id: b, gpus: 1}, {id: c, gpus: 2}]
    expect:
      - {at: 40m, quiet: starved, findings: []}

  - name: waiting-on-communication notes a job that looks busy on few SMs
    nodes:
      - gpus:
          - {index: 0-1, signals: {util: 0.82, sm_active: 0.29}}
          - {index: 2-3, signals: {util: 1, sm_active: 0.052}}
    jobs: [{id: a, gpus: 0-1}, {id: b, gpus: 2-3}]
    expect:
      - {at: 30m, quiet: waiting-on-communication}
      - at: 35m
        findings: [{rule: waiting-on-communication, job: a, severity: info}, {rule: waiting-on-communication, job: b}]

  - name: waiting-on-communication needs every one of its signs
    nodes:
      - gpus:
          - {index: 0-1, signals: {util: 0.78, sm_active: 0.2}}
          - {index: 2-3, signals: {util: 1, sm_active: 0.31}}
          - {index: 4-5, signals: {util: 1, sm_active: 0.048}}
          - {index: 6, signals: {util: 1, sm_active: 0.2}}
    jobs: [{id: less-busy, gpus: 0-1}, {id: computes, gpus: 2-3}, {id: hangs, gpus: 4-5}, {id: one-gpu, gpus: 6}]
    expect:
      - {at: 40m, quiet: waiting-on-communication}

  - name: inefficient notes a busy job that leaves the tensor cores idle
    nodes: [{gpus: [{signals: {sm_active: 0.62, tensor_active: 0.095}}]}]
    jobs: [{id: "4711"}]
    expect:
      - {at: 30m, quiet: inefficient}
      - {at: 35m, findings: [{rule: inefficient, job: "4711", severity: info}]}

  - name: inefficient leaves out jobs that use them, or are less busy
    nodes:
      - gpus:
          - {index: 0, signals: {sm_active: 0.9, tensor_active: 0.105}}
          - {index: 1, signals: {sm_active: 0.58, tensor_active: 0}}
    jobs: *two
    expect:
      - {at: 40m, quiet: inefficient, findings: []}
