# The built-in rules on missing GPUs, PCIe, NVLink and fabric ports.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: gpu-missing cordons after three minutes, until the GPU is back
    nodes: [{gpus: [{index: 0-1, signals: {temperature: 50}}, {index: 1, listed: 1x5m 0x5m 1}]}]
    expect:
      - {at: 7m, quiet: gpu-missing}
      - {at: 8m, findings: [{rule: gpu-missing, gpu: 1, severity: ticket}], actions: {gpu01: cordon}}
      - {at: 15m, findings: [], actions: {}}

  - name: gpu-missing outlasts a partial scrape
    nodes: [{gpus: [{index: 0-1, signals: {temperature: 50}}, {index: 1, listed: 1x5m 0x3m 1}]}]
    expect:
      - {at: 12m, quiet: gpu-missing, findings: []}

  - name: pcie-link-narrow steers work away from a busy GPU that lost lanes
    nodes: [{gpus: [{signals: {util: 0.9, pcie_width_max: 16, pcie_width: 16x2m 8}}]}]
    expect:
      - {at: 6m, quiet: pcie-link-narrow}
      - {at: 7m, findings: [{rule: pcie-link-narrow, severity: ticket}], actions: {gpu01: avoid}}

  - name: pcie-link-narrow lets an idle GPU drop lanes
    nodes: [{gpus: [{signals: {util: 0.9x2m 0, pcie_width_max: 16, pcie_width: 16x2m 8}}]}]
    expect:
      - {at: 10m, quiet: pcie-link-narrow, findings: []}

  - name: pcie-replay-rate opens a ticket at nine replays a minute
    nodes: [{gpus: [{signals: {pcie_replays: 0+9x20}}]}]
    expect:
      - {at: 10m, quiet: pcie-replay-rate}
      - {at: 11m, findings: [{rule: pcie-replay-rate, severity: ticket, action: none}]}

  - name: pcie-replay-rate ignores eight a minute, an old count and one burst
    nodes: [{gpus: [{index: 0, signals: {pcie_replays: 9000+8x20}}, {index: 1, signals: {pcie_replays: 0x5m 50000}}]}]
    expect:
      - {at: 15m, quiet: pcie-replay-rate, findings: []}

  - name: nvlink-down cordons for one lost link
    nodes: [{gpus: [{signals: {nvlinks_up: 18x2m 17}}]}]
    expect:
      - {at: 6m, quiet: nvlink-down}
      - {at: 7m, findings: [{rule: nvlink-down, severity: ticket}], actions: {gpu01: cordon}}

  - name: nvlink-down waits for links to train again
    nodes: [{gpus: [{signals: {nvlinks_up: 18x2m 0x5m 18}}]}]
    expect:
      - {at: 10m, quiet: nvlink-down, findings: []}

  - name: nvlink-errors steers work away at 21 errors a minute
    nodes: [{gpus: [{signals: {nvlink_errors: 0+21x20}}]}]
    expect:
      - {at: 10m, quiet: nvlink-errors}
      - {at: 11m, findings: [{rule: nvlink-errors, severity: ticket}], actions: {gpu01: avoid}}

  - name: nvlink-errors ignores 20 a minute, and one burst
    nodes: [{gpus: [{index: 0, signals: {nvlink_errors: 0+20x20}}, {index: 1, signals: {nvlink_errors: 0x5m 50000}}]}]
    expect:
      - {at: 15m, quiet: nvlink-errors, findings: []}

  - name: nvlink-slow-errors opens a ticket for six errors an hour beside clean GPUs
    step: 10m
    settings: &coarse {interval: 10m, stale_after: 20m}
    nodes: [{gpus: [{index: 0-3, signals: {nvlink_errors: 7}}, {index: 0, signals: {nvlink_errors: 90+1x7h}}]}]
    expect:
      - {at: 5h, quiet: nvlink-slow-errors}
      - {at: 6h, findings: [{rule: nvlink-slow-errors, gpu: 0, severity: ticket, action: none}]}

  - name: nvlink-slow-errors finds both ends of a link on a node with four GPUs
    step: 10m
    settings: *coarse
    nodes:
      - {name: "gpu[01-02]", gpus: [{index: 0-3, model: A100, signals: {nvlink_errors: 7}}]}
      - {name: gpu02, gpus: [{index: 2-3, signals: {nvlink_errors: 90+2x7h}}]}
    expect:
      - {at: 6h, findings: [{rule: nvlink-slow-errors, node: gpu02, gpu: 2-3}]}

  - name: nvlink-slow-errors ignores errors on all GPUs, two bursts, a fast rise, and errors that are no recoveries
    step: 10m
    settings: *coarse
    nodes:
      - {name: gpu01, gpus: [{index: 0-3, signals: {nvlink_errors: 0+1x7h}}]}
      - name: gpu02
        gpus:
          - {index: 0-6, signals: {nvlink_errors: 0}}
          - {index: 0, signals: {nvlink_errors: 0 50x110m 99}}
          - {index: 1, signals: {nvlink_errors: 0+9000x7h}}
          - {index: 2, signals: {nvlink_errors: 0+1x7h, nvlink_recoveries: 0}}
    expect:
      - {at: 6h30m, quiet: nvlink-slow-errors, findings: [{rule: nvlink-errors, node: gpu02, gpu: 1}]}

  - name: nvlink-recoveries opens a ticket for one recovery, and nvlink-recovery-failed also steers work away
    nodes:
      - {name: gpu01, gpus: [{signals: {nvlink_recoveries: 4x5m 5}}]}
      - {name: gpu02, gpus: [{signals: {nvlink_recovery_failures: 4x5m 5}}]}
    expect:
      - {at: 4m, quiet: [nvlink-recoveries, nvlink-recovery-failed]}
      - at: 20m
        findings: [{rule: nvlink-recoveries, node: gpu01, opened: 5m}, {rule: nvlink-recovery-failed, node: gpu02}]
        actions: {gpu02: avoid}

  - name: recoveries do not count while the GPU joins its fabric again, and do afterwards
    nodes:
      - gpus:
          - signals:
              fabric_waiting: 0x9m 1x2m 0
              nvlink_recoveries: 0x11m 18x9m 19
              nvlink_recovery_failures: 0x10m 2
    expect:
      - {at: 19m, quiet: [nvlink-recoveries, nvlink-recovery-failed]}
      - {at: 21m, findings: [{rule: nvlink-recoveries}]}

  - name: nvlink-fabric-unhealthy clears where a source gives the state and no status
    nodes: [{gpus: [{signals: {fabric_waiting: 1x15m 0}}]}]
    expect:
      - {at: 11m, actions: {gpu01: cordon}}
      - {at: 26m, findings: [], actions: {}}

  - name: recoveries do not count while the links train after a boot or a reset
    nodes:
      - name: gpu[01-02]
        gpus: [{index: 0-1, signals: {nvlink_recoveries: 0x3m 18, nvlink_recovery_failures: 0x3m 2}}]
    events: [{at: 1m, node: gpu01, kind: reboot}, {at: 150s, node: gpu02, gpu: 0, kind: gpu_reset}]
    expect:
      - {at: 12m, quiet: [nvlink-recoveries, nvlink-recovery-failed]}

  - name: nvlink-fabric-unhealthy cordons after ten minutes
    nodes: [{gpus: [{signals: {fabric_unhealthy: 1}}]}]
    expect:
      - {at: 10m, findings: [{rule: nvlink-fabric-unhealthy, severity: ticket}], actions: {gpu01: cordon}}

  - name: nvlink-fabric-unhealthy waits out a restart of Fabric Manager
    nodes: [{gpus: [{signals: {fabric_unhealthy: 1x10m 0}}]}]
    expect:
      - {at: 12m, quiet: nvlink-fabric-unhealthy, findings: []}

  - name: nvlink-fabric-unhealthy cordons a node whose registration never completes, until it does
    nodes: [{gpus: [{signals: {fabric_waiting: 1x12m 0, fabric_unhealthy: _x12m 0}}]}]
    expect:
      - {at: 10m, findings: [{rule: nvlink-fabric-unhealthy}], actions: {gpu01: cordon}}
      - {at: 22m, findings: [], actions: {}}

  - name: nvlink-fabric-unhealthy lets registration take nine minutes after a boot, and after a restart
    nodes: [{gpus: [{signals: {fabric_waiting: 0 1x9m 0x2m 1x9m 0}}]}]
    events: [{at: 1m, kind: reboot}]
    expect:
      - {at: 25m, quiet: nvlink-fabric-unhealthy}

  - name: nvlink-fabric-unhealthy clears where no source says whether the GPU waits
    nodes: [{gpus: [{signals: {fabric_unhealthy: 1x11m 0}}]}]
    expect:
      - {at: 20m, actions: {gpu01: cordon}}
      - {at: 21m, actions: {}}

  - name: nvlink-fabric-degraded steers work away, and waits out the restart of a switch
    nodes: [{gpus: [{index: 0, signals: {fabric_degraded: 1}}, {index: 1, signals: {fabric_degraded: 1x10m 0}}]}]
    expect:
      - {at: 9m, quiet: nvlink-fabric-degraded}
      - {at: 11m, findings: [{rule: nvlink-fabric-degraded, gpu: 0, severity: ticket}], actions: {gpu01: avoid}}

  - name: port-missing steers work away after five minutes
    nodes: [{ports: [{name: [mlx5_0/1, mlx5_1/1], signals: {up: 1}}, {name: mlx5_1/1, listed: 1x2m 0}]}]
    expect:
      - {at: 7m, findings: [{rule: port-missing, port: mlx5_1/1, severity: ticket}], actions: {gpu01: avoid}}

  - name: port-missing outlasts a reload of the adapter's driver
    nodes: [{ports: [{name: [mlx5_0/1, mlx5_1/1], signals: {up: 1}}, {name: mlx5_1/1, listed: 1x2m 0x5m 1}]}]
    expect:
      - {at: 10m, quiet: port-missing, findings: []}

  - name: port-down steers work away after ten minutes
    nodes: [{ports: [{name: mlx5_0/1, signals: {up: 1x2m 0}}]}]
    expect:
      - {at: 12m, findings: [{rule: port-down, port: mlx5_0/1, severity: ticket}], actions: {gpu01: avoid}}

  - name: port-down ignores the reboot of a switch, and a port without a cable
    nodes: [{ports: [{name: mlx5_0/1, signals: {up: 1x2m 0x10m 1}}, {name: mlx5_1/1, signals: {up: 0}}]}]
    expect:
      - {at: 15m, quiet: port-down, findings: []}

  - name: port-slow steers work away from a link at half its rate
    nodes: [{ports: [{name: mlx5_0/1, signals: {up: 1, speed: 400x2m 200}}]}]
    expect:
      - {at: 12m, findings: [{rule: port-slow, port: mlx5_0/1, severity: ticket}], actions: {gpu01: avoid}}

  - name: port-slow ignores a link that trains again, and a slower storage network
    nodes:
      - ports:
          - {name: [mlx5_0/1, mlx5_1/1, mlx5_2/1, mlx5_3/1], signals: {up: 1, speed: 400}}
          - {name: [mlx5_4/1, mlx5_5/1], signals: {up: 1, speed: 100}}
          - {name: mlx5_0/1, signals: {speed: 400x2m 200x10m 400}}
    expect:
      - {at: 15m, quiet: port-slow, findings: []}

  - name: port-flapping opens on the third fall within an hour
    nodes: [{ports: [{name: mlx5_0/1, signals: {up: 1, link_downs: 7 8x25m 9x30m 10}}]}]
    expect:
      - {at: 55m, quiet: port-flapping}
      - {at: 56m, findings: [{rule: port-flapping, severity: ticket}], actions: {gpu01: avoid}}

  - name: port-flapping ignores three falls in 65 minutes
    nodes: [{ports: [{name: mlx5_0/1, signals: {up: 1, link_downs: 7 8x30m 9x35m 10}}]}]
    expect:
      - {at: 67m, quiet: port-flapping, findings: []}

  - name: port-flapping opens and clears with a counter that is stuck or absent, and with the counter alone
    nodes:
      - ports:
          - {name: mlx5_0/1, signals: {up: &flaps 1 0 1 0 1 0 1, link_downs: 255}}
          - {name: mlx5_1/1, signals: {up: *flaps}}
          - {name: mlx5_2/1, signals: {link_downs: 0 1 1 2 2 3}}
          - {name: mlx5_3/1, signals: {up: 1 0 1 0 1, link_downs: 0 1 1 2}}
    expect:
      - {at: 4m, quiet: port-flapping}
      - at: 5m
        findings:
          - {rule: port-flapping, port: mlx5_0/1}
          - {rule: port-flapping, port: mlx5_1/1}
          - {rule: port-flapping, port: mlx5_2/1}
      - {at: 125m, findings: []}

  - name: port-recoveries opens at the fifth recovery of an hour
    nodes: [{ports: [{name: mlx5_0/1, signals: {link_recoveries: 20 24x30m 25}}]}]
    expect:
      - {at: 30m, quiet: port-recoveries}
      - {at: 31m, findings: [{rule: port-recoveries, severity: ticket, action: none}]}

  - name: port-errors opens a ticket at 11 errors a minute
    nodes: [{ports: [{name: mlx5_0/1, signals: {errors: 0+11x20}}]}]
    expect:
      - {at: 10m, quiet: port-errors}
      - {at: 11m, findings: [{rule: port-errors, severity: ticket, action: none}]}

  - name: port-errors ignores 10 a minute, and one burst
    nodes: [{ports: [{name: mlx5_0/1, signals: {errors: 0+10x20}}, {name: mlx5_1/1, signals: {errors: 0x5m 9000}}]}]
    expect:
      - {at: 15m, quiet: port-errors, findings: []}
