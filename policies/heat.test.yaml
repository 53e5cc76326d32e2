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

  - name: overheating goes by the GPU's own limits, and not by one that cannot be right
    nodes:
      - gpus:
          - {index: 0, signals: {temperature: 89, temperature_limit: 89}}
          - {index: 1, signals: {memory_temperature: 86, memory_temperature_limit: 85}}
          - {index: 2, signals: {temperature: 88, temperature_limit: 89}}
          - {index: 3, signals: {temperature: 99, temperature_limit: 110}}
          - {index: 4, signals: {memory_temperature: 105, memory_temperature_limit: 105}}
          - {index: 5, signals: {temperature: 70, temperature_limit: 0}}
    expect:
      - {at: 6m, findings: [{rule: overheating, gpu: 0-1}]}

  - name: overheating lets a hot spot with no known limit reach 104, unless the GPU is throttling
    nodes:
      - gpus:
          - {index: 0-2, model: AMD Instinct MI300X}
          - {index: 3, signals: {temperature_is_hot_spot: 1}}
          - {index: 0, signals: {temperature: 105}}
          - {index: 1, signals: {temperature: 98, throttle_thermal: 1}}
          - {index: 2, signals: {temperature: 99, throttle_thermal: 0}}
          - {index: 3, signals: {temperature: 104}}
    expect:
      - {at: 6m, findings: [{rule: overheating, gpu: 0-1}]}

  - name: hardware-slowdown cordons, also where no source gives the causes
    nodes:
      - gpus:
          - {index: 0, signals: {throttle_hardware: &late 0x10m 1, throttle_thermal: 0, throttle_power_brake: 0}}
          - {index: 1, signals: {throttle_hardware: *late}}
    expect:
      - {at: 22m, quiet: hardware-slowdown}
      - {at: 23m, findings: [{rule: hardware-slowdown, gpu: 0-1, severity: ticket}], actions: {gpu01: cordon}}

  - name: hardware-slowdown allows eight minutes in ten, and leaves heat and the power brake to their rules
    nodes:
      - gpus:
          - {index: 0, signals: {throttle_hardware: *spells}}
          - {index: 1, signals: {throttle_hardware: 0x10m 1, throttle_thermal: 0x12m 1}}
          - {index: 2, signals: {throttle_hardware: 1, throttle_power_brake: 1}}
    expect:
      - at: 29m
        quiet: hardware-slowdown
        findings: [{rule: sustained-thermal-throttle, gpu: 1}, {rule: power-brake, gpu: 2}]
