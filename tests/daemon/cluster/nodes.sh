# shellcheck shell=bash
# Nodes with networks of their own. Sourcing this runs the test again inside private namespaces, so
# that nothing in it can reach, or be reached from, outside.
PATH+=:/usr/sbin:/sbin # for iproute2, which is not all on an ordinary user's path
isolate=(unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc)
if (($$ != 1)); then
    command -v ip >/dev/null && "${isolate[@]}" ip link add type veth &&
        exec "${isolate[@]}" "$0" "$@"
    echo "skipped: this needs iproute2, and user and network namespaces with veth"
    exit 77
fi
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
declare -A holder

on() {
    ${enter[$1]} "${@:2}"
}

node_create() {
    unshare --net --mount --uts sh -c "mount -t sysfs none /sys; hostname $1; touch $1.made; exec sleep infinity" &
    holder[$1]=$!
    enter[$1]="nsenter --target $! --net --mount --uts --wd=$folder"
    eventually test -e "$1.made"
    on "$1" ip link set lo up
}

switch_create() {
    ip link add "$1" up type bridge mcast_snooping 0
}

is_running() {
    [[ $(on "$1" ip link show "$2") == *"state UP"* && $(bridge link show dev "$1-$2") == *forwarding* ]]
}

# plug NODE INTERFACE SWITCH ADDRESS...
plug() {
    local address
    ip link add "$1-$2" type veth peer name "$2" netns "${holder[$1]}"
    ip link set "$1-$2" up master "$3"
    on "$1" ip link set "$2" up
    for address in "${@:4}"; do
        if [[ $address == *:* ]]; then
            on "$1" ip address add "$address/64" dev "$2" nodad
        else
            on "$1" ip address add "$address/24" dev "$2"
        fi
    done
    eventually is_running "$1" "$2"
}

# For launchers. The nodes share a file system, so "rank" tells each rank its node's socket.
rank_script_write() {
    cat >rank <<END
#!/bin/sh
COLLD_SOCKET=$folder/\$(hostname).sock exec $(command -v test-cluster-rank)
END
    chmod +x rank
}
