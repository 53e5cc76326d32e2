# The built-in rules on kernel events. Run them with: healthguard policy test policies/
version: 1
policies: builtin.yaml
settings: {interval: 1m}
tests:
  - name: fatal-xid pages and cordons at once, and clears after a reboot and the soak
    nodes: [{name: "gpu[01-02]", gpus: [{index: 0-1, signals: {temperature: 50}}]}]
    events:
      - {at: 90s, node: gpu02, gpu: 1, xid: 79}
      - {at: 30m, node: gpu02, kind: reboot}
    expect:
      - at: 90s
        findings: &fatal [{rule: fatal-xid, node: gpu02, gpu: 1, severity: page, action: cordon}]
        actions: {gpu02: cordon}
        notifications: [{severity: page, nodes: gpu02, summary: Xid 79}]
      - {at: 39m, findings: *fatal, actions: {gpu02: cordon}, notifications: []}
      - {at: 46m, findings: [], actions: {}}
      - {at: 52m, notifications: [{severity: page, status: resolved}]}

  - name: fatal-xid knows a fall off the bus, a failed start, an SXid and an AMD error
    nodes: [{name: "gpu[01-04]", gpus: [{pci: "0000:3b:00"}]}]
    settings: {max_out: 4}
    events:
      - {at: 0, node: gpu01, gpu: "0000:3b:00", kind: fallen_off_bus}
      - {at: 0, node: gpu02, gpu: "0000:3b:00", kind: init_failed}
      - {at: 0, node: gpu03, kind: sxid, code: 20034}
      - {at: 0, node: gpu04, gpu: "0000:3b:00", kind: amd, text: 1 uncorrectable hardware errors detected}
    expect:
      - {at: 0, findings: [{rule: fatal-xid, node: "gpu[01-04]"}], actions: {"gpu[01-04]": cordon}}

  - name: fatal-xid on every node takes out only a tenth of them
    nodes: [{name: "gpu[01-20]", gpus: [{}]}]
    events:
      - {at: 0, node: "gpu[01-02]", gpu: 0, xid: 119}
      - {at: 1m, node: "gpu[03-20]", gpu: 0, xid: 119}
    expect:
      - at: 1m
        findings: [{rule: fatal-xid, node: "gpu[01-20]"}]
        actions: {"gpu[01-02]": cordon, "gpu[03-20]": avoid}

  - name: fatal-xid ignores a double-bit error from before the reboot
    events:
      - {at: 0, kind: reboot}
      - {at: 1m, gpu: 0, xid: 48, boot_id: the-boot-before}
    expect:
      - {at: 2m, quiet: fatal-xid, findings: [], actions: {}, notifications: []}

  - name: degrading-xid opens a ticket, and is neither fatal nor unknown
    events: [{at: 0, gpu: 0, xid: 92}]
    expect:
      - at: 5m
        findings: [{rule: degrading-xid, severity: ticket, action: none}]
        quiet: [fatal-xid, unknown-xid, application-xid]
        notifications: [{severity: ticket, rule: degrading-xid}]

  - name: unknown-xid keeps a ticket for a day, and takes no node out
    step: 1h
    settings: {interval: 1h}
    events: [{at: 0, gpu: 0, xid: 999}]
    expect:
      - {at: 23h, findings: [{rule: unknown-xid, severity: ticket, action: none}], quiet: fatal-xid}
      - {at: 24h, findings: []}

  - name: application-xid tells nobody, however many there are
    events: [{at: 0, gpu: 0, xid: 13, count: 5000}]
    expect:
      - at: 59m
        findings: [{rule: application-xid, severity: info, action: none, count: 5000}]
        quiet: [fatal-xid, degrading-xid, unknown-xid]
        notifications: []
      - {at: 1h, findings: []}

  - name: application-xid ignores the clean-up after a cancelled job
    events: [{at: 0, gpu: 0, xid: 45}]
    expect:
      - {at: 1m, quiet: [application-xid, degrading-xid], findings: []}

  - name: repeated-context-timeout cordons on the third in six hours
    step: 30m
    settings: {interval: 30m}
    events: [{at: [0, 3h, 5h59m], gpu: 0, xid: 109}]
    expect:
      - {at: 5h58m, quiet: repeated-context-timeout, actions: {}}
      - at: 5h59m
        findings: [{rule: repeated-context-timeout, severity: ticket}, {rule: degrading-xid}]
        actions: {gpu01: cordon}

  - name: repeated-context-timeout counts neither older events nor other GPUs
    step: 30m
    settings: {interval: 30m}
    nodes: [{gpus: [{index: 0-1}]}]
    events:
      - {at: [0, 3h, 6h1m], gpu: 0, xid: 109}
      - {at: 4h, gpu: 1, xid: 109}
    expect:
      - {at: 6h1m, quiet: repeated-context-timeout, actions: {}}

  - name: job-application-xid blames a job that fails on three nodes
    rules: [job-application-xid, gpu-application-xid]
    nodes: &three [{name: "gpu[01-03]", gpus: [{}]}]
    jobs: [{id: "4711"}]
    events:
      - {at: 1m, node: "gpu[01-02]", gpu: 0, xid: 31}
      - {at: 10m, node: gpu03, gpu: 0, xid: 31}
    expect:
      - {at: 9m, quiet: job-application-xid}
      - at: 10m
        findings: [{rule: job-application-xid, job: "4711", node: "gpu[01-03]", severity: info, action: none}]
        notifications: []

  - name: job-application-xid does not join errors that are eleven minutes apart
    nodes: *three
    jobs: [{id: "4711"}]
    events:
      - {at: 1m, node: "gpu[01-02]", gpu: 0, xid: 31}
      - {at: 12m, node: gpu03, gpu: 0, xid: 31}
    expect:
      - {at: 12m, quiet: job-application-xid}

  - name: gpu-application-xid suspects a GPU on which four jobs fail
    step: 30m
    settings: &slow {interval: 30m, stale_after: 1h}
    rules: gpu-application-xid
    jobs: &four
      - {id: a, until: 3h}
      - {id: b, from: 3h, until: 6h}
      - {id: c, from: 6h, until: 9h}
      - {id: d, from: 9h}
    events: [{at: [1h, 4h, 7h, 12h30m], gpu: 0, xid: 13}]
    expect:
      - {at: 12h, quiet: gpu-application-xid}
      - {at: 12h30m, findings: [{rule: gpu-application-xid, severity: ticket, action: none}]}

  - name: gpu-application-xid counts each job once, for twelve hours
    step: 30m
    settings: *slow
    jobs: *four
    events: [{at: [1h, 4h, 5h, 7h, 8h, 13h30m], gpu: 0, xid: 13}]
    expect:
      - {at: 13h30m, quiet: gpu-application-xid}

  - name: host-fault pages once for several faults, outlasts a GPU reset, and clears after a reboot and the soak
    nodes: [{name: gpu01, gpus: [{index: 0, signals: {temperature: 50}}]}]
    events:
      - at: 1m
        log: |
          nvme nvme1: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10
          nvme nvme1: Disabling device after reset failure: -19
          XFS (nvme1n1): Filesystem has been shut down due to log error (0x2).
      - {at: 5m, gpu: 0, kind: gpu_reset}
      - {at: 30m, kind: reboot}
    expect:
      - at: 1m
        findings: &host [{rule: host-fault, severity: page, action: cordon}]
        actions: {gpu01: cordon}
        notifications: [{severity: page, summary: the NVMe controller nvme1}]
        quiet: fatal-xid
      - {at: 29m, findings: *host, actions: {gpu01: cordon}}
      - {at: 46m, findings: [], actions: {}}

  - name: host-fault ignores a job's image file, a corrected error and the firmware's record of the boot before
    events:
      - at: 0
        log: |
          EXT4-fs (loop7): Remounting filesystem read-only
          EDAC MC2: 3 CE memory read error on CPU_SrcID#1_MC#0_Chan#2_DIMM#0
          BERT: Error records from previous boot:
          [Hardware Error]: event severity: fatal
    expect:
      - {at: 1m, quiet: [host-fault, host-warning], findings: []}

  - name: host-fault takes no node out when the volumes of pods stop on all nodes, or a disk of a mirror dies
    nodes: [{name: "gpu[01-04]", gpus: [{}]}]
    events:
      - {at: 0, node: "gpu[01-03]", log: "EXT4-fs (sdk): Remounting filesystem read-only"}
      - at: 0
        node: gpu04
        log: |
          nvme nvme1: Disabling device after reset failure: -19
          md/raid1:md0: Disk failure on nvme1n1p2, disabling device.
    expect:
      - {at: 1m, quiet: host-fault, findings: [{rule: host-warning, node: "gpu[01-04]"}], actions: {}}

  - name: host-warning opens a ticket for one corrupt page, and clears after a day
    step: 1h
    settings: {interval: 1h, stale_after: 2h}
    rules: [host-fault, host-warning]
    events: [{at: 0, log: "Memory failure: 0x51c0de: recovery action for dirty LRU page: Recovered"}]
    expect:
      - {at: 23h, findings: [{rule: host-warning, severity: ticket, action: none}], quiet: host-fault}
      - {at: 25h, findings: []}

  - name: library-mismatch gives both versions, takes no node out, and clears after an hour
    rules: library-mismatch
    events:
      - at: 0
        log: |
          NVRM: API mismatch: the client has the version 575.57.08, but
          NVRM: this kernel module has the version 570.133.20.  Please
    expect:
      - at: 0
        findings: [{rule: library-mismatch, severity: ticket, action: none}]
        notifications: [{severity: ticket, summary: "library 575.57.08, and the kernel module is 570.133.20"}]
      - {at: 61m, findings: []}

  - name: library-mismatch ignores the version that the driver logs when it loads
    events: [{at: 0, log: "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.133.20"}]
    expect:
      - {at: 1m, quiet: library-mismatch}

  - name: fatal-xid takes a fatal PCIe error and the Xid after it as one fault of the GPU
    nodes: [{name: gpu01, gpus: [{pci: "0000:4c:00"}]}]
    events:
      - at: 0
        log: |
          pcieport 0000:4b:01.0: AER: Uncorrectable (Fatal) error message received from 0000:4c:00.0
          nvidia 0000:4c:00.0: AER: can't recover (no error_detected callback)
          NVRM: Xid (PCI:0000:4c:00): 79, GPU has fallen off the bus.
          pcieport 0000:4b:01.0: AER: device recovery failed
    expect:
      - {at: 0, findings: [{rule: fatal-xid, gpu: "0000:4c:00"}], quiet: [host-fault, host-warning]}
