# A site's changes to the built-in policy. List it second:  policies: [builtin, site.yaml]
version: 1

xid_classes:
  fatal: [109]                  # here, one context-switch timeout is enough

rules:
  # A built-in rule's name: only the keys given here change.
  - name: fatal-xid
    runbook: https://wiki.example/gpu/fatal-xid

  - name: correctable-ecc-rate
    when: increase(ecc_correctable[1h]) > 500
    action: avoid

  - name: stranded-allocation
    for: 1h

  # New rules.
  - name: pcie-replays          # the built-in pcie-replay-rate only opens a ticket
    summary: very noisy PCIe link
    when: rate(pcie_replays[10m]) > 10
    for: 10m
    severity: ticket
    action: avoid
    match: {model: "*H100*"}
    dry_run: true               # see what it would do before trusting it
    runbook: Reseat the GPU and its riser.

  - name: scratch-not-mounted
    summary: scratch is not mounted
    scope: node
    when: check.scratch == 2    # critical; 3 would mean that the check could not tell
    for: 2m
    severity: ticket
    action: cordon
    exclude: {nodes: "gpu[001-004]"}
    runbook: Mount /scratch. The node returns by itself.
