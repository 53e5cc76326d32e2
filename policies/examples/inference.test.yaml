version: 1
policies: [builtin, inference.yaml]
settings: {interval: 1m}
tests:
  - name: growing-request-queue opens when the queue never empties and keeps growing
    nodes: &busy [{gpus: [{index: 0-1, signals: {util: 0.9}}]}]
    jobs: [{id: chat, signals: {queue_length: 11+1x30}}]
    expect:
      - {at: 13m, quiet: growing-request-queue}
      - {at: 16m, findings: [{rule: growing-request-queue, job: chat}], notifications: [{severity: ticket}]}

  - name: growing-request-queue allows a burst, and a long queue that is steady
    nodes: *busy
    jobs:
      - {id: burst, gpus: 0, signals: {queue_length: 0+50x6 300-50x6}}
      - {id: steady, gpus: 1, signals: {queue_length: 40}}
    expect:
      - {at: 25m, quiet: growing-request-queue, findings: []}

  - name: slow-requests waits for the caches to warm
    nodes: *busy
    jobs: [{id: chat, signals: {request_latency: 5.1}}]
    expect:
      - {at: 20m, quiet: slow-requests}
      - {at: 21m, findings: [{rule: slow-requests, job: chat, severity: ticket}]}

  - name: slow-requests allows one slow request
    nodes: *busy
    jobs: [{id: chat, signals: {request_latency: 5x16m 60 5}}]
    expect:
      - {at: 25m, quiet: slow-requests, findings: []}
