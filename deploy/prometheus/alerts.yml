# `critical` means that traffic goes wrong now, and is meant to page. `warning` can wait for working hours.
# `info` is a notice of what was done, and asks for nothing.
# What every daemon of a datacenter may see at once is summed up, so that one cause is one alert.
groups:
  - name: consul-reconciler
    rules:
      - alert: ConsulReconcilerDown
        expr: up{job="consul-reconciler"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The reconciler on {{ $labels.node }} cannot be scraped.
          runbook: docs/monitoring.md#daemon-down

      - alert: ConsulReconcilerNoCompletePass
        expr: |
          consul_reconciler_healthy == 0
            unless on (instance) consul_reconciler_problems{fault=~"token|denied"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The reconciler on {{ $labels.node }} completes no pass, so stale entries may go unnoticed.
          runbook: docs/monitoring.md#no-complete-pass

      - alert: ConsulReconcilerNoLeader
        expr: |
          min by (datacenter) (
            consul_reconciler_standby and on (instance) consul_reconciler_info{scope="cluster", dry_run="false"}
          ) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Every replica in {{ $labels.datacenter }} is on standby, so nothing cleans up after dead hosts.
          runbook: docs/monitoring.md#no-leader

      - alert: ConsulReconcilerTokenTrouble
        expr: sum by (datacenter, node, instance) (consul_reconciler_problems{fault=~"token|denied"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A token of the reconciler on {{ $labels.node }} is refused or lacks a right.
          runbook: docs/monitoring.md#token-trouble

      - alert: ConsulReconcilerStaleEntriesTakeTraffic
        expr: |
          sum by (datacenter) (
            consul_reconciler_stale_entries{passing="true"} > 0
              unless on (instance) consul_reconciler_info{dry_run="true"}
              unless on (instance) consul_reconciler_paused == 1
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Stale entries in {{ $labels.datacenter }} pass their checks, and are not being removed.
          runbook: docs/monitoring.md#stale-entries-staying

      - alert: ConsulReconcilerStaleEntriesStaying
        expr: |
          sum by (datacenter) (
            consul_reconciler_stale_entries{passing="false"} > 0
              unless on (instance) consul_reconciler_info{dry_run="true"}
              unless on (instance) consul_reconciler_paused == 1
              unless on (instance) consul_reconciler_breaker_open == 1
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Stale entries in {{ $labels.datacenter }} are not being removed. They take no traffic.
          runbook: docs/monitoring.md#stale-entries-staying

      - alert: ConsulReconcilerEntriesHeld
        # While passes are incomplete, every entry may be held, and another alert names the cause.
        expr: |
          max by (datacenter) (
            consul_reconciler_oldest_hold_seconds > 15 * 60
              unless on (instance) consul_reconciler_healthy == 0
          )
        labels:
          severity: warning
        annotations:
          summary: Entries in {{ $labels.datacenter }} take traffic although Nomad has given their allocations up.
          runbook: docs/monitoring.md#entries-held

      - alert: ConsulReconcilerServicesMissing
        # A task that does not run has no service to miss.
        expr: |
          sum by (datacenter) (
            consul_reconciler_entries{verdict=~"missing|register", reason!~"task_waiting|task_restarting"}
          ) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Services run in {{ $labels.datacenter }} that Consul does not have.
          runbook: docs/monitoring.md#services-missing

      - alert: ConsulReconcilerServiceWithoutTraffic
        # Each host of such a service counts it, and so does cluster scope.
        expr: max by (datacenter) (consul_reconciler_services_without_traffic) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A service in {{ $labels.datacenter }} should run, and none of its instances takes traffic.
          runbook: docs/monitoring.md#service-without-traffic

      - alert: ConsulReconcilerCatalogDisagrees
        expr: |
          sum by (datacenter, node, instance) (
            consul_reconciler_entries{verdict="keep", reason="catalog_disagrees"}
          ) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The catalog contradicts the agent of {{ $labels.node }} about checks, so traffic ignores their health.
          runbook: docs/monitoring.md#catalog-disagrees

      - alert: ConsulReconcilerServicesDiffer
        expr: |
          sum by (datacenter) (
            consul_reconciler_entries{verdict="keep", reason=~"service_differs|service_undeclared"}
          ) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Services in {{ $labels.datacenter }} are not registered as their jobs say.
          runbook: docs/monitoring.md#services-differ

      - alert: ConsulReconcilerDeadTaskRegistered
        expr: sum by (datacenter, instance) (consul_reconciler_entries{verdict="keep", reason="allocation_stuck"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Nomad calls a dead task running on {{ $labels.instance }}, so its service stays in Consul.
          runbook: docs/monitoring.md#dead-task-registered

      - alert: ConsulReconcilerMaintenanceForgotten
        expr: sum by (datacenter) (consul_reconciler_entries{verdict="keep", reason="in_maintenance"}) > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: Maintenance mode has hidden running services in {{ $labels.datacenter }} for two hours.
          runbook: docs/monitoring.md#forgotten-maintenance

      - alert: ConsulReconcilerHostLost
        expr: sum by (datacenter) (consul_reconciler_entries{verdict="keep", reason="host_lost"}) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Entries in {{ $labels.datacenter }} are kept on a host that Consul and Nomad have both lost.
          runbook: docs/monitoring.md#host-lost

      - alert: ConsulReconcilerNomadServicesStale
        expr: |
          sum by (datacenter) (
            (
              consul_reconciler_leftovers{kind="nomad_service", reason="not_enabled"}
                or consul_reconciler_leftovers{kind="nomad_service", verdict="remove"}
            ) unless on (instance) consul_reconciler_info{dry_run="true"}
          ) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Nomad's own registry in {{ $labels.datacenter }} gives out addresses of allocations that have ended.
          runbook: docs/monitoring.md#stale-services-in-nomad

      - alert: ConsulReconcilerEntriesReturning
        # An entry that keeps returning is counted again every 10 minutes.
        expr: sum by (datacenter, node, instance) (increase(consul_reconciler_removals_total{outcome="returned"}[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Entries that the reconciler on {{ $labels.node }} removes keep coming back.
          runbook: docs/monitoring.md#entries-returning

      - alert: ConsulReconcilerBreakerOpen
        expr: max by (datacenter) (consul_reconciler_breaker_open) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The breaker holds removals in {{ $labels.datacenter }}, as after a partition or a restore.
          runbook: docs/monitoring.md#breaker-open

      - alert: ConsulReconcilerPauseForgotten
        expr: max by (datacenter) (consul_reconciler_paused) == 1
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: Removals in {{ $labels.datacenter }} have been paused for two hours.
          runbook: docs/monitoring.md#forgotten-pause

      - alert: ConsulReconcilerTemplateFailing
        expr: consul_reconciler_templates{state="failing"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A template on {{ $labels.node }} fails, so its file lacks an edit or no longer follows Consul.
          runbook: docs/monitoring.md#template-failing

      - alert: ConsulReconcilerAllocationUnfollowed
        # Every daemon of the job reports the same allocation.
        expr: max by (datacenter) (consul_reconciler_unfollowed_allocations) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: In {{ $labels.datacenter }}, an allocation of an edited job has no daemon, so its files are out of date.
          runbook: docs/monitoring.md#allocation-unfollowed

      - alert: ConsulReconcilerJournalBehind
        expr: consul_reconciler_journal_behind == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The reconciler on {{ $labels.node }} cannot write its state file, so its journal lacks removals.
          runbook: docs/monitoring.md#journal-behind

      - alert: ConsulReconcilerDegraded
        expr: |
          consul_reconciler_degraded == 1
            unless on (instance) consul_reconciler_healthy == 0
            unless on (instance) consul_reconciler_paused == 1
            unless on (instance) consul_reconciler_breaker_open == 1
            unless on (instance) consul_reconciler_stale_entries > 0
            unless on (instance) consul_reconciler_leftovers{kind="nomad_service", verdict="remove"} > 0
            unless on (instance) consul_reconciler_templates{state="failing"} > 0
            unless on (instance) consul_reconciler_unfollowed_allocations > 0
            unless on (instance) consul_reconciler_journal_behind == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The reconciler on {{ $labels.node }} needs attention, for a cause that has no alert of its own.
          runbook: docs/monitoring.md#degraded

      - alert: ConsulReconcilerRemoved
        # increase() misses what a daemon removes before its first scrape, so a new daemon's counter is taken whole.
        expr: |
          sum by (datacenter, node, instance, reason) (
            consul_reconciler_removals_total{outcome="removed"} > 0
              and on (instance) time() - process_start_time_seconds < 600
              or increase(consul_reconciler_removals_total{outcome="removed"}[10m]) > 0
          )
        labels:
          severity: info
        annotations:
          summary: >-
            The reconciler on {{ $labels.node }} removed stale entries
            (about {{ $value | printf "%.0f" }}, {{ $labels.reason }}).
          runbook: docs/monitoring.md#notices

      - alert: ConsulReconcilerRemovedLeftovers
        # Tokens have a counter of their own, which has no `kind`.
        expr: |
          label_replace(
            sum by (datacenter, node, instance, kind) (
              (
                consul_reconciler_leftover_removals_total{outcome="removed"} > 0
                  or consul_reconciler_revocations_total{outcome="removed"} > 0
              ) and on (instance) time() - process_start_time_seconds < 600
                or increase(consul_reconciler_leftover_removals_total{outcome="removed"}[10m]) > 0
                or increase(consul_reconciler_revocations_total{outcome="removed"}[10m]) > 0
            ),
            "kind", "token", "kind", ""
          )
        labels:
          severity: info
        annotations:
          summary: >-
            The reconciler on {{ $labels.node }} removed leftovers
            (about {{ $value | printf "%.0f" }}, of the kind {{ $labels.kind }}).
          runbook: docs/monitoring.md#notices

      - alert: ConsulReconcilerWouldRemove
        expr: |
          sum by (datacenter, node, instance, reason) (
            (
              max_over_time(consul_reconciler_entries{verdict="remove"}[10m])
                or max_over_time(consul_reconciler_leftovers{verdict="remove"}[10m])
            ) and on (instance) consul_reconciler_info{dry_run="true"}
          )
        labels:
          severity: info
        annotations:
          summary: >-
            The dry run on {{ $labels.node }} would remove what is stale
            ({{ $value | printf "%.0f" }}, {{ $labels.reason }}).
          runbook: docs/monitoring.md#notices
