# Prometheus alert rules for Millpond. docs/operations.md says what to do about each.
groups:
  - name: millpond
    rules:
      - alert: PoolDown
        expr: millpond_outage > 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} cannot connect to its database

      - alert: PoolRefusesCallers
        expr: |
          increase(db_client_connection_timeouts_total[5m])
            + increase(millpond_queue_full_total[5m]) > 0
          unless max_over_time(millpond_outage[6m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} is too busy to serve every caller

      - alert: PoolWaitsAreLong
        expr: |
          histogram_quantile(0.99, rate(db_client_connection_wait_time_seconds_bucket[5m])) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} keeps one caller in a hundred waiting over 250 ms

      - alert: PoolNearlyFull
        expr: |
          max without (kind) (millpond_warning{kind=~"high_use|no_idle_connection"}) > 0
          unless millpond_outage > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} has few or no connections to spare

      - alert: PoolLeaseLeaked
        expr: increase(millpond_leaks_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} has a lease held past leak_warning; the log names its line

      - alert: PoolConnectionsKeepDying
        expr: increase(millpond_rebuilt_total[15m]) > 2 * db_client_connection_max
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.db_client_connection_pool_name }} on {{ $labels.instance }} has replaced all its connections more than twice in 15 minutes

      - alert: PoolsNearServerLimit
        expr: |
          sum without (instance) (db_client_connection_max + 1)
            > 0.8 * min without (instance) (millpond_server_limit)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The instances of pool {{ $labels.db_client_connection_pool_name }} may take over 80% of the connections that the server allows
