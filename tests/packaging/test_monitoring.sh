#!/usr/bin/env bash
# The alerts and the dashboard's queries, on a Prometheus that scrapes two daemons.
top=$(realpath "$(dirname "$0")/../..")
# shellcheck source=tests/daemon/cluster/common.sh
source "$top/tests/daemon/cluster/common.sh"
# shellcheck source=tests/cli/ctl/common.sh
source "$top/tests/cli/ctl/common.sh"

metrics_address() {
    sed -n 's|.*http://\(127.0.0.1:[0-9]*\)/metrics|\1|p' "$1.log"
}

prometheus_address() {
    ss -Hltnp | awk -v own="pid=$prometheus," 'index($0, own) { print $4; found = 1 } END { exit !found }'
}

# finds QUERY [FILTER]: it has results, of which jq finds the filter true.
finds() {
    promtool query instant -o json "$url" "$1" >query.out && jq -e "length > 0 and (${2:-true})" query.out
}

scenario "the rules that take minutes, on made-up series"
promtool test rules "$top/tests/packaging/alerts.yml" >rules.out 2>&1

daemon_start a metrics_listen=127.0.0.1:0 metrics_labels=names
daemon_start b metrics_listen=127.0.0.1:0 metrics_labels=names
sed 's/> 300$/> 1/' "$top/packaging/monitoring/alerts.yml" >alerts.yml
cat >prometheus.yml <<END
global: { scrape_interval: 500ms, evaluation_interval: 500ms }
rule_files: [alerts.yml]
scrape_configs:
  - job_name: colld
    static_configs:
      - { targets: ["$(metrics_address a)"], labels: { instance: a } }
      - { targets: ["$(metrics_address b)"], labels: { instance: b } }
END
prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:0 \
    2>prometheus.log &
prometheus=$!
eventually prometheus_address
url=http://$(prometheus_address)

scenario "a hang, a join that lacks a rank and a lost rank each set off their alert"
loop_start "lost@${address[a]}" "a b"
kill -KILL "${job_pids[lost]##* }"
COLL_TIMEOUT_MS=200000 rank_start alone 0 2 a
COLL_TIMEOUT_MS=200000 training_start "a a b b" 1 3 sleeps
firing='alertstate="firing"'
eventually finds "ALERTS{$firing,alertname='ColldRankLate',description='tensor_parallel'}" \
    'map(.metric | [.global_rank, .instance, .job_id]) == [["3", "b", "4711"]]'
eventually finds "ALERTS{$firing,alertname='ColldCallStalled'}" \
    'map(.metric.communicator) | sort == ["train", "train/1"]'
eventually finds "ALERTS{$firing,alertname='ColldJoinStalled'}" 'map(.metric.instance) == ["a"]'
eventually finds "ALERTS{$firing,alertname='ColldPeerLost'}"
ctl a metrics | promtool check metrics

scenario "each of the dashboard's queries finds something"
# shellcheck disable=SC2016 # Grafana's variables
mapfile -t queries < <(jq -r '.panels[].targets[].expr' "$top/packaging/monitoring/dashboard.json" |
    sed 's/$node/.*/g; s/$__rate_interval/1m/g; s/ or vector(0)//')
((${#queries[@]} > 10))
for query in "${queries[@]}"; do
    eventually finds "$query"
done

scenario "the stall's alerts end with it"
touch go
eventually finds "absent(ALERTS{alertname=~'ColldCallStalled|ColldRankLate'})"
training_finish
kill "$prometheus"
daemons_stop
