# For `promtool test rules`: the alerts that take minutes, and that a healthy cluster sets off none.
rule_files: [../../packaging/monitoring/alerts.yml]
tests:
  - name: a healthy job, with a checkpoint of four minutes and an old error
    interval: 1m
    input_series:
      - { series: 'up{job="colld"}', values: 1x40 }
      - { series: colld_uptime_seconds, values: 0+60x40 }
      - { series: 'colld_rank_stall_seconds{id="1",rank="0"}', values: 0x24 60+60x3 0x12 }
      - { series: 'colld_rank_collectives_started_total{id="1",rank="0"}', values: 1+9x40 }
      - { series: 'colld_rank_collectives_started_total{id="1",rank="1"}', values: 0+9x40 }
      - { series: 'colld_rank_wait_seconds_total{id="1",rank="0"}', values: 0+9x40 }
      - { series: 'colld_rank_wait_seconds_total{id="1",rank="1"}', values: 0+3x40 }
      - { series: 'colld_errors_total{status="COLL_ERR_NETWORK"}', values: 1x40 }
    promql_expr_test:
      - { expr: "max_over_time(ALERTS[20m])", eval_time: 40m, exp_samples: [] }

  - name: a daemon that is down, one that restarts, and a straggler
    interval: 1m
    input_series:
      - { series: 'up{job="colld",instance="a"}', values: 1x9 0x10 }
      - { series: 'colld_uptime_seconds{instance="b"}', values: 50 9 50 9 50 9+60x15 }
      - { series: 'colld_rank_wait_seconds_total{id="1",global_rank="0"}', values: 0+40x20 }
      - { series: 'colld_rank_wait_seconds_total{id="1",global_rank="1"}', values: 0+42x20 }
      - { series: 'colld_rank_wait_seconds_total{id="1",global_rank="2"}', values: 0+2x20 }
    promql_expr_test:
      - expr: count by (alertname, instance, global_rank) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ColldDown",instance="a"}', value: 1 }
          - { labels: '{alertname="ColldRestarting",instance="b"}', value: 1 }
          - { labels: '{alertname="ColldStraggler",global_rank="2"}', value: 1 }
