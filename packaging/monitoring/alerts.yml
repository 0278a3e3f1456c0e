# Prometheus alerts for colld. They expect a scrape job called "colld". The labels description and
# job_id are there only with the setting `metrics_labels = names`.
groups:
  - name: colld
    rules:
      - alert: ColldDown
        expr: up{job="colld"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: colld on {{ $labels.instance }} does not answer

      - alert: ColldRestarting
        expr: resets(colld_uptime_seconds[30m]) > 2
        labels:
          severity: warning
        annotations:
          summary: colld on {{ $labels.instance }} keeps restarting

      - record: id:colld_rank_stall_seconds:max
        expr: max by (id, user, communicator, description, job_id) (colld_rank_stall_seconds)

      # Raise each 300 above the longest time for which ranks rightly wait, as during a checkpoint.
      - alert: ColldCallStalled
        expr: id:colld_rank_stall_seconds:max > 300
        labels:
          severity: critical
        annotations:
          summary: A call on {{ or $labels.description $labels.communicator $labels.id }} has stalled
          description: Run `colld-ctl doctor {{ $labels.id }}` on one of its nodes.

      - alert: ColldRankLate
        expr: |
          colld_rank_collectives_started_total
            < on (id) group_left () max by (id) (colld_rank_collectives_started_total)
          and on (id) id:colld_rank_stall_seconds:max > 300
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.global_rank }} on {{ $labels.instance }} holds up {{ or $labels.description $labels.communicator $labels.id }}
          description: Run `colld-ctl doctor {{ $labels.id }}` there to see where it is.

      - alert: ColldJoinStalled
        expr: colld_join_stall_seconds > 300
        labels:
          severity: warning
        annotations:
          summary: Ranks of user {{ $labels.user }} on {{ $labels.instance }} wait for others to join

      # The rank that the others wait for is the one that waits least.
      - alert: ColldStraggler
        expr: |
          rate(colld_rank_wait_seconds_total[5m])
            < on (id) group_left () quantile by (id) (0.5, rate(colld_rank_wait_seconds_total[5m])) - 0.2
        for: 10m
        labels:
          severity: info
        annotations:
          summary: Rank {{ $labels.global_rank }} on {{ $labels.instance }} slows {{ or $labels.description $labels.communicator $labels.id }} down

      # A counter appears with its first error, which increase() does not see.
      - alert: ColldPeerLost
        expr: |
          increase(colld_errors_total{status=~"COLL_ERR_(PEER_LOST|NETWORK)"}[10m]) > 0
          or (colld_errors_total{status=~"COLL_ERR_(PEER_LOST|NETWORK)"}
            unless colld_errors_total offset 10m)
        labels:
          severity: info
        annotations:
          summary: A job of user {{ $labels.user }} on {{ $labels.instance }} lost a rank, a node or a link
