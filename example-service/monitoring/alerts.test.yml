# Run with `promtool test rules alerts.test.yml`.
# In each case instance "bad" earns the alert and instance "good" only comes close.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an outage fires, and a blip does not
    interval: 1m
    input_series:
      - { series: 'millpond_outage{instance="bad",db_client_connection_pool_name="bank"}', values: 0 1 1 0 }
      - { series: 'millpond_outage{instance="good"}', values: 0 0 1 0 }
    alert_rule_test:
      - alertname: PoolDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: bad, db_client_connection_pool_name: bank, severity: critical }
            exp_annotations: { summary: Pool bank on bad cannot connect to its database }
      - { alertname: PoolDown, eval_time: 3m, exp_alerts: [] }

  - name: timeouts and a full queue fire, unless an outage explains them
    interval: 1m
    input_series:
      - { series: 'db_client_connection_timeouts_total{instance="bad"}', values: 0 0 3 3 }
      - { series: 'millpond_queue_full_total{instance="bad"}', values: 0x3 }
      - { series: 'db_client_connection_timeouts_total{instance="full"}', values: 0x3 }
      - { series: 'millpond_queue_full_total{instance="full"}', values: 0 0 3 3 }
      - { series: 'db_client_connection_timeouts_total{instance="good"}', values: 0 0 3 3 }
      - { series: 'millpond_queue_full_total{instance="good"}', values: 0x3 }
      - { series: 'millpond_outage{instance="good"}', values: 0 1 1 0 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="PoolRefusesCallers",instance="bad"}', value: 1 }
          - { labels: '{alertname="PoolRefusesCallers",instance="full"}', value: 1 }

  - name: long waits fire when over one in a hundred
    interval: 1m
    input_series:
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="bad",le="0.25"}', values: 0+980x15 }
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="bad",le="1"}', values: 0+1000x15 }
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="bad",le="+Inf"}', values: 0+1000x15 }
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="good",le="0.25"}', values: 0+995x15 }
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="good",le="1"}', values: 0+1000x15 }
      - { series: 'db_client_connection_wait_time_seconds_bucket{instance="good",le="+Inf"}', values: 0+1000x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="PoolWaitsAreLong",instance="bad"}', value: 1 }]

  - name: lasting high use fires, and a peak or an outage does not
    interval: 1m
    input_series:
      - { series: 'millpond_warning{instance="bad",kind="high_use"}', values: 1x6 }
      - { series: 'millpond_warning{instance="bad",kind="no_idle_connection"}', values: 1x6 }
      - { series: 'millpond_warning{instance="good",kind="high_use"}', values: 0x3 1x2 }
      - { series: 'millpond_warning{instance="down",kind="no_idle_connection"}', values: 1x6 }
      - { series: 'millpond_outage{instance="down"}', values: 1x6 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="PoolNearlyFull",instance="bad"}', value: 1 }
          - { labels: '{alertname="PoolDown",instance="down"}', value: 1 }

  - name: a new leak fires, and an old one does not
    interval: 1m
    input_series:
      - { series: 'millpond_leaks_total{instance="bad"}', values: 0 0 1 }
      - { series: 'millpond_leaks_total{instance="good"}', values: 4 4 4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: [{ labels: '{alertname="PoolLeaseLeaked",instance="bad"}', value: 1 }]

  - name: steady deaths fire, and one restart does not
    interval: 1m
    input_series:
      - { series: 'millpond_rebuilt_total{instance="bad"}', values: 0+2x15 }
      - { series: 'db_client_connection_max{instance="bad"}', values: 10x15 }
      - { series: 'millpond_rebuilt_total{instance="good"}', values: 0x7 10x7 }
      - { series: 'db_client_connection_max{instance="good"}', values: 10x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="PoolConnectionsKeepDying",instance="bad"}', value: 1 }]

  - name: instances that each fit the server fire when together they do not
    interval: 1m
    input_series:
      - { series: 'db_client_connection_max{job="bad",instance="a"}', values: 40x10 }
      - { series: 'db_client_connection_max{job="bad",instance="b"}', values: 40x10 }
      - { series: 'millpond_server_limit{job="bad",instance="a"}', values: 100x10 }
      - { series: 'millpond_server_limit{job="bad",instance="b"}', values: 100x10 }
      - { series: 'db_client_connection_max{job="good",instance="c"}', values: 79x10 }
      - { series: 'millpond_server_limit{job="good",instance="c"}', values: 100x10 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="PoolsNearServerLimit",job="bad"}', value: 1 }]
