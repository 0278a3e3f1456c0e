# shellcheck shell=bash
# shellcheck disable=SC2154 # the cluster tests' variables
# For tests of whole jobs of rank.c. Source it after what the cluster tests share.

# training_start "DAEMON..." COUNT [RANK FAULT]: the job "train", whose id is 4711.
training_start() {
    local daemons rank fault
    read -ra daemons <<<"$1"
    rm -f go stop
    for rank in "${!daemons[@]}"; do
        fault=
        [[ $rank != "${3-}" ]] || fault=$4
        COLLD_SOCKET=$folder/${daemons[rank]}.sock COLL_JOB=train@${coordinator:-${address[a]}} \
            COLL_RANK=$rank COLL_SIZE=${#daemons[@]} SLURM_JOB_ID=4711 \
            ${enter[${daemons[rank]}]-} test-ctl-rank "$2" "$fault" >>train.out 2>&1 &
        job_pids[train]+=" $!"
    done
    eventually job_is_running train
}

training_finish() {
    touch go stop
    job_succeeds train
}

# says DAEMON PATTERN ARGUMENT...: colld-ctl's output, which is left in ctl.out, matches.
says() {
    ctl "$1" "${@:3}" >ctl.out && grep -qE -- "$2" ctl.out
}

command -v jq >/dev/null || skip "jq is not installed"
