# The built-in rules on GPU memory, and on the driver's own verdicts.
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: uncorrectable-ecc pages for one error, and not for corrected ones
    nodes: [{gpus: [{signals: {ecc_uncorrectable: 0x5m 1, ecc_correctable: 0+5x10}}]}]
    expect:
      - {at: 4m, quiet: uncorrectable-ecc, findings: []}
      - {at: 5m, findings: [{rule: uncorrectable-ecc}], actions: {gpu01: cordon}, notifications: [{severity: page}]}

  - name: uncorrectable-ecc catches an error from before the first report
    nodes: [{gpus: [{signals: {ecc_uncorrectable: 2}}]}]
    expect:
      - {at: 0, findings: [{rule: uncorrectable-ecc}]}

  - name: remap-pending steers work away, and is no failure
    nodes: [{gpus: [{signals: {remapped_rows: 3, remap_pending: 0x2m 1x3m 0, remap_failed: 0}}]}]
    expect:
      - {at: 1m, quiet: remap-pending}
      - {at: 2m, findings: [{rule: remap-pending, severity: ticket}], actions: {gpu01: avoid}}
      - {at: 15m, findings: [], actions: {}, quiet: remap-failed}

  - name: remap-failed cordons, and outlives a reboot
    nodes: [{gpus: [{signals: {remap_failed: 1}}]}]
    events: [{at: 5m, kind: reboot}]
    expect:
      - {at: 0, findings: [{rule: remap-failed, severity: ticket}], actions: {gpu01: cordon}}
      - {at: 25m, findings: [{rule: remap-failed}, {rule: stalled}], actions: {gpu01: cordon}}

  - name: sram-threshold-exceeded goes by the flag, not by corrected errors
    nodes: [{gpus: [{signals: {sram_threshold_exceeded: 0x3m 1, ecc_correctable: 0+50x3}}]}]
    expect:
      - {at: 2m, quiet: sram-threshold-exceeded}
      - {at: 3m, findings: [{rule: sram-threshold-exceeded, severity: ticket}], actions: {gpu01: cordon}}

  - name: correctable-ecc-rate opens at the 1,001st error of an hour
    nodes: [{gpus: [{signals: {ecc_correctable: 0+20x50 1001}}]}]
    expect:
      - {at: 50m, quiet: correctable-ecc-rate}
      - {at: 51m, findings: [{rule: correctable-ecc-rate, severity: ticket, action: none}]}

  - name: correctable-ecc-rate ignores an old count, a reset and 900 an hour
    nodes: [{gpus: [{signals: {ecc_correctable: 500000+15x10 0+15x70}}]}]
    expect:
      - {at: 80m, quiet: correctable-ecc-rate, findings: []}

  - name: correctable-ecc-storm cordons at 1,100 errors a second
    step: 10s
    settings: &fine {interval: 10s}
    rules: correctable-ecc-storm
    nodes: [{gpus: [{signals: {ecc_correctable: 0+11000x10m}}]}]
    expect:
      - {at: 6m, quiet: correctable-ecc-storm}
      - {at: 6m30s, findings: [{rule: correctable-ecc-storm, severity: ticket}], actions: {gpu01: cordon}}

  - name: correctable-ecc-storm ignores 950 a second, and a huge burst of 80 seconds
    step: 10s
    settings: *fine
    nodes:
      - gpus:
          - {index: 0, signals: {ecc_correctable: 0+9500x10m}}
          - {index: 1, signals: {ecc_correctable: 0+1e6x8}}
    expect:
      - {at: 8m, quiet: correctable-ecc-storm, actions: {}}

  - name: reset-required pages, and waits for a repair
    nodes: [{gpus: [{signals: {reset_required: 0x2m 1 0}}]}]
    events: [{at: 20m, gpu: 0, kind: gpu_reset}]
    expect:
      - {at: 1m, quiet: reset-required}
      - {at: 19m, findings: [{rule: reset-required, severity: page, opened: 2m}], actions: {gpu01: cordon}}
      - {at: 36m, findings: [], actions: {}}

  - name: gpu-lost pages when the driver says so
    nodes: [{gpus: [{signals: {lost: 0 1}}]}]
    expect:
      - {at: 1m, findings: [{rule: gpu-lost}], actions: {gpu01: cordon}, notifications: [{severity: page}]}

  - name: gpu-lost does not take a gap in telemetry for a loss
    nodes: [{gpus: [{signals: {lost: 0 _}}]}]
    expect:
      - {at: 12m, quiet: gpu-lost, actions: {}}

  - name: vendor-unhealthy cordons until the check has passed for half an hour
    nodes: [{gpus: [{signals: {vendor_unhealthy: 0x2m 1x3m 0}}]}]
    expect:
      - {at: 3m, quiet: vendor-unhealthy}
      - {at: 34m, findings: [{rule: vendor-unhealthy, severity: ticket, opened: 4m}], actions: {gpu01: cordon}}
      - {at: 35m, findings: [], actions: {}}

  - name: vendor-unhealthy ignores one bad sample, however long it stands, and acts on the second
    step: 30s
    settings: {interval: 30s, stale_after: 30m}
    nodes:
      - {name: gpu01, gpus: [{signals: {vendor_unhealthy: 0 1 0}}]}
      - {name: gpu02, reporting: &seldom 1 0x10m 1 0x10m 1, gpus: [{signals: {vendor_unhealthy: 0x10m 1x10m 0}}]}
      - {name: gpu03, reporting: *seldom, gpus: [{signals: {vendor_unhealthy: 0x10m 1}}]}
    expect:
      - {at: 20m, quiet: vendor-unhealthy}
      - {at: 22m, findings: [{rule: vendor-unhealthy, node: gpu03}]}

  - name: vendor-warning opens a ticket after half an hour, but not beside a failure
    nodes:
      - {name: gpu01, gpus: [{index: 0, signals: {vendor_warning: 1}}, {index: 1, signals: {vendor_warning: 1x30m 0}}]}
      - {name: gpu02, gpus: [{signals: {vendor_warning: 1, vendor_unhealthy: 1}}]}
    expect:
      - {at: 29m, quiet: vendor-warning}
      - at: 31m
        findings: [{rule: vendor-warning, node: gpu01, gpu: 0, action: none}, {rule: vendor-unhealthy, node: gpu02}]

  - name: retired-pages steers work away from 60 pages
    nodes: [{gpus: [{signals: {retired_pages: 59x2m 60}}]}]
    expect:
      - {at: 1m, quiet: retired-pages}
      - {at: 2m, findings: [{rule: retired-pages, severity: ticket}], actions: {gpu01: avoid}}

  - name: remapped-rows-growing opens at the fifth row of a day, and clears when a day has passed
    step: 30m
    settings: &coarse {interval: 30m, stale_after: 1h}
    nodes: [{gpus: [{signals: {remapped_rows: 40+1x4 44x10h 45}}]}]
    expect:
      - {at: 12h, quiet: remapped-rows-growing}
      - {at: 13h, findings: [{rule: remapped-rows-growing, severity: ticket, action: none}]}
      - {at: 26h, findings: []}

  - name: remapped-rows-growing ignores a high count, and five rows in over a day
    step: 30m
    settings: *coarse
    nodes: [{gpus: [{index: 0, signals: {remapped_rows: 300}}, {index: 1, signals: {remapped_rows: 0 3x25h 5}}]}]
    expect:
      - {at: 27h, quiet: remapped-rows-growing}

  - name: repair-pending steers work away until the reset
    nodes: [{gpus: [{signals: {repair_pending: 0x2m 1x3m 0, memory_unrepairable: 0}}]}]
    expect:
      - {at: 1m, quiet: repair-pending}
      - {at: 2m, findings: [{rule: repair-pending, severity: ticket}], actions: {gpu01: avoid}}
      - {at: 15m, findings: [], actions: {}, quiet: memory-unrepairable}

  - name: memory-unrepairable cordons
    nodes: [{gpus: [{signals: {memory_unrepairable: 1}}]}]
    expect:
      - {at: 0, findings: [{rule: memory-unrepairable, severity: ticket}], actions: {gpu01: cordon}}

  - name: diagnostic-failed cordons at once
    nodes: [{gpus: [{signals: {diagnostic_failed: 0 1}}]}]
    expect:
      - {at: 0, quiet: diagnostic-failed}
      - {at: 1m, findings: [{rule: diagnostic-failed, severity: ticket}], actions: {gpu01: cordon}}
