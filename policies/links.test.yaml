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

  - name: nvlink-fabric-unhealthy cordons after ten minutes
    nodes: [{gpus: [{signals: {fabric_unhealthy: 1}}]}]
    expect:
      - {at: 10m, findings: [{rule: nvlink-fabric-unhealthy, severity: ticket}], actions: {gpu01: cordon}}

  - name: nvlink-fabric-unhealthy waits out a restart of Fabric Manager
    nodes: [{gpus: [{signals: {fabric_unhealthy: 1x10m 0}}]}]
    expect:
      - {at: 12m, quiet: nvlink-fabric-unhealthy, findings: []}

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

  - name: port-errors opens a ticket at 11 errors a minute
    nodes: [{ports: [{name: mlx5_0/1, signals: {errors: 0+11x20}}]}]
    expect:
      - {at: 10m, quiet: port-errors}
      - {at: 11m, findings: [{rule: port-errors, severity: ticket, action: none}]}

  - name: port-errors ignores 10 a minute, and one burst
    nodes: [{ports: [{name: mlx5_0/1, signals: {errors: 0+10x20}}, {name: mlx5_1/1, signals: {errors: 0x5m 9000}}]}]
    expect:
      - {at: 15m, quiet: port-errors, findings: []}
