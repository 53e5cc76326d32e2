# The built-in rules on heat and power.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: sustained-thermal-throttle cordons, and cooling down does not clear it
    nodes: [{gpus: [{signals: {temperature: 85, throttle_thermal: 0x10m 1x15m 0}}]}]
    expect:
      - {at: 22m, quiet: sustained-thermal-throttle}
      - {at: 23m, findings: &slowed [{rule: sustained-thermal-throttle, severity: ticket}], actions: {gpu01: cordon}}
      - {at: 45m, findings: *slowed, actions: {gpu01: cordon}}

  - name: sustained-thermal-throttle allows eight minutes in ten, and the power cap
    nodes: [{gpus: [{signals: {throttle_thermal: &spells 0x2m 1x8m 0x2m 1x8m 0x2m 1x8m, throttle_power_cap: 1}}]}]
    expect:
      - {at: 29m, quiet: sustained-thermal-throttle, findings: []}

  - name: power-brake cordons when the brake stays on
    nodes: [{gpus: [{signals: {throttle_power_brake: 0x10m 1}}]}]
    expect:
      - {at: 22m, quiet: power-brake}
      - {at: 23m, findings: [{rule: power-brake, severity: ticket}], actions: {gpu01: cordon}}

  - name: power-brake allows eight minutes in ten
    nodes: [{gpus: [{signals: {throttle_power_brake: *spells}}]}]
    expect:
      - {at: 29m, quiet: power-brake, findings: []}

  - name: sustained-thermal-throttle and power-brake open at 85% of the time
    step: 30s
    settings: {interval: 30s}
    nodes:
      - gpus:
          - signals:
              throttle_thermal: &mostly 0x90s 1x510s 0x90s 1x510s
              throttle_power_brake: *mostly
    expect:
      - {at: 16m, findings: [{rule: sustained-thermal-throttle}, {rule: power-brake}]}

  - name: overheating opens above 95, above 100 in memory, and from 90 while throttling
    nodes:
      - gpus:
          - {index: 0, signals: {temperature: 96}}
          - {index: 1, signals: {temperature: 70, memory_temperature: 101}}
          - {index: 2, signals: {temperature: 90, throttle_thermal: 1}}
    expect:
      - {at: 4m, quiet: overheating}
      - {at: 5m, findings: [{rule: overheating, gpu: 0-2, severity: ticket}], actions: {gpu01: cordon}}

  - name: overheating allows each limit itself, and a short peak
    nodes:
      - gpus:
          - {index: 0, signals: {temperature: 95, memory_temperature: 100, throttle_thermal: 0}}
          - {index: 1, signals: {temperature: 89, throttle_thermal: 1x7m 0}}
          - {index: 2, signals: {temperature: 99x5m 80 99}}
    expect:
      - {at: 9m, quiet: overheating, actions: {}}
