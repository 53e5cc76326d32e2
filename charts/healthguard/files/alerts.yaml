# Prometheus rules that watch healthguard itself. Send them by a route that does not depend on it.
# HealthguardDown expects the scrape job to be called `healthguard`.
groups:
  - name: healthguard
    rules:
      - alert: HealthguardDown
        expr: up{job="healthguard"} == 0 or absent(up{job="healthguard"})
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "healthguard is not running, or cannot be scraped"
          description: >-
            Nobody takes sick nodes out, and nobody is told. Nodes that are out stay out. Read the controller's log, and start it.

      - alert: HealthguardNotDeciding
        expr: time() - healthguard_last_decision_timestamp_seconds > 180
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} has stopped making decisions"
          description: >-
            Look for 'internal error' in the controller's log, and restart it. Check also that its clock agrees with Prometheus's.

      - alert: HealthguardStoreFailing
        expr: healthguard_store_ok == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} cannot store its decisions"
          description: >-
            It acts on nothing until it can. Check the disk of its state folder, or its database server.

      - alert: HealthguardNoLeader
        expr: max by (cluster) (healthguard_leader) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} has no leader"
          description: >-
            Every controller stands by, so nothing is acted on. Their logs say why.

      - alert: HealthguardSchedulerFailing
        expr: healthguard_scheduler_ok == 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} cannot read or write {{ $labels.scheduler }}"
          description: >-
            Sick nodes may stay in service. `healthguard status` gives the cause.

      - alert: HealthguardNotifierFailing
        expr: healthguard_notifications_failing == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} cannot reach {{ $labels.notifier }}"
          description: >-
            Its messages wait, or one of its replicas misses them. `healthguard status` gives the cause.

      - alert: HealthguardMessageRefused
        expr: healthguard_notifications_refused > min_over_time(healthguard_notifications_refused[1h])
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.notifier }} refused a message from healthguard in {{ $labels.cluster }}"
          description: >-
            It will not be sent again. `healthguard status` gives the cause, and shows the nodes that need attention.

      - alert: HealthguardHeartbeatFailing
        expr: healthguard_heartbeat_ok == 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The heartbeat of healthguard in {{ $labels.cluster }} does not go out"
          description: >-
            `healthguard status` gives the cause.

      - alert: HealthguardPolicyBroken
        expr: healthguard_policy_ok == 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The policy of healthguard in {{ $labels.cluster }} has a mistake"
          description: >-
            The last good policy still runs, but a restart would fail. Run `healthguard policy lint`.

      - alert: HealthguardBlind
        expr: healthguard_nodes{state="unknown"} / ignoring (state) sum without (state) (healthguard_nodes) > 0.25
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} has no fresh data on over a quarter of its nodes"
          description: >-
            Faults on them go unnoticed. Check the agents and the exporters.

      - alert: HealthguardOverLimit
        expr: healthguard_nodes_over_limit > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The limit keeps sick nodes in service in {{ $labels.cluster }}"
          description: >-
            Repair the nodes that are out. If the fleet is healthy, mend the rule that fires on it.

      - alert: HealthguardLeftPaused
        expr: healthguard_paused == 1
        for: 4h
        labels: {severity: ticket}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} has been paused for four hours"
          description: >-
            It takes no node out until `healthguard unpause`.

      - alert: HealthguardInternalErrors
        expr: increase(healthguard_internal_errors_total[1h]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "healthguard in {{ $labels.cluster }} ran into a bug"
          description: >-
            It goes on running. Please report the 'internal error' in its log.
