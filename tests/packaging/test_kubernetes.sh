#!/usr/bin/env bash
# The manifests, on a Kubernetes API server without nodes. It checks and admits them; nothing runs.
top=$(realpath "$(dirname "$0")/../..")
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$top/tests/daemon/cluster/nodes.sh"
manifests=$top/packaging/container

kube() {
    kubectl --kubeconfig /dev/null --cache-dir cache --server https://127.0.0.1:6443 --token test \
        --certificate-authority certificates/apiserver.crt "$@"
}

ip link set lo up
openssl genrsa -out accounts.key 2048 2>/dev/null
echo test,test,0,system:masters >tokens
etcd --data-dir etcd >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates --token-auth-file tokens \
    --advertise-address 10.1.0.1 --bind-address 127.0.0.1 --service-cluster-ip-range 10.2.0.0/24 \
    --service-account-issuer test --service-account-key-file accounts.key \
    --service-account-signing-key-file accounts.key >server.log 2>&1 &
eventually kube get --raw /readyz

scenario "the steps of the manual"
kube apply --validate=strict --warnings-as-errors --kustomize "$manifests"
kube --namespace colld create secret generic colld-key --from-file=cluster.key=key
kube --namespace colld create serviceaccount default # which a controller would do
kube apply --validate=strict --warnings-as-errors --filename "$manifests/pod.yaml"

scenario "the DaemonSet's pod is admitted"
kube --namespace colld get daemonset colld --output json >daemonset.json
is daemonset.json '[.. | .image? // empty] | unique == ["registry.example.com/colld"]'
jq '{apiVersion: "v1", kind: "Pod", metadata: {name: "colld"}, spec: .spec.template.spec}' daemonset.json |
    kube --namespace colld create --validate=strict --warnings-as-errors --filename -

scenario "colld takes its command line"
# shellcheck disable=SC2016 # Kubernetes' variables
mapfile -t command < <(jq -r '.spec.template.spec.containers[0].command[]' daemonset.json |
    sed 's/$(NODE_NAME)/a/; s/$(NODE_IP)/127.0.0.1/; s|/etc/colld/cluster.key|key|')
"${command[@]}" --check-config >config.out
holds config.out "^advertise = 127.0.0.1" "^metrics_listen = .*9457"
