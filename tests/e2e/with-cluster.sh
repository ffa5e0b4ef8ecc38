#!/usr/bin/env bash
# Runs a command against a throwaway Kubernetes cluster of two nodes, without Docker. Needs root.
#
#   with-cluster.sh DIRECTORY COMMAND [ARGUMENT...]
#
# Every node gets the image archives DIRECTORY/*.tar, one of which must be pause:1. Logs go to DIRECTORY/logs.
# COMMAND gets a KUBECONFIG with the context gracedelete-e2e. All programs come from PATH; run.sh installs them.
#
# The cluster and COMMAND run in private network, mount and PID namespaces with no route out, and keep their
# state in a tmpfs. The kernel removes all of it when this script ends, even by SIGKILL.
set -euo pipefail

readonly NODE_COUNT=2 STARTUP_TIMEOUT_SECONDS=300
# The control plane is 10.199.0.254. Node N is 10.199.0.N, and its pods are in 10.197.N.0/24.
readonly NODE_NETWORK=10.199.0 POD_NETWORK=10.197 SERVICE_NETWORK=10.198.0
readonly CONTROL_PLANE_ADDRESS=$NODE_NETWORK.254
readonly STATE_DIRECTORY=/run/cluster

# start_daemon LOG_NAME PROGRAM [ARGUMENT...]: in a session of its own, so Ctrl-C in COMMAND does not reach it.
start_daemon() {
  setsid --fork "${@:2}" </dev/null >"$directory/logs/$1.log" 2>&1
}

# wait_until DESCRIPTION COMMAND [ARGUMENT...]
wait_until() {
  local deadline=$((SECONDS + STARTUP_TIMEOUT_SECONDS))
  until "${@:2}" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      tail --lines=10 "$directory"/logs/*.log >&2
      echo "Timed out after $STARTUP_TIMEOUT_SECONDS s waiting until $1; see $directory/logs" >&2
      exit 1
    fi
    sleep 0.5
  done
}

# create_certificate NAME SUBJECT [OPTION...]: the options are those of `openssl req`.
create_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -keyout "$1.key" -out "$1.crt" "${@:3}" 2>>"$directory/logs/openssl.log"
}

# create_kubeconfig NAME SUBJECT: the API server also serves with the certificate of `admin`.
create_kubeconfig() {
  create_certificate "$1" "$2" -CA "$STATE_DIRECTORY/ca.crt" -CAkey "$STATE_DIRECTORY/ca.key" \
    -addext basicConstraints=CA:FALSE \
    -addext "subjectAltName=IP:$CONTROL_PLANE_ADDRESS,IP:$SERVICE_NETWORK.1,DNS:kubernetes.default.svc"
  cat >"$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: gracedelete-e2e
contexts: [{name: gracedelete-e2e, context: {cluster: e2e, user: e2e}}]
clusters:
  - name: e2e
    cluster: {server: "https://$CONTROL_PLANE_ADDRESS:6443", certificate-authority: $STATE_DIRECTORY/ca.crt}
users: [{name: e2e, user: {client-certificate: $PWD/$1.crt, client-key: $PWD/$1.key}}]
YAML
}

mount_tmpfs() {
  local path
  for path; do mount --mkdir --types tmpfs tmpfs "$path"; done
}

# Makes the host's kernel settings and cgroups read-only. /proc/sys/net belongs to the network namespace.
protect_host() {
  local setting copy mount_point
  mount --bind /proc/sys/net /proc/sys/net
  mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  # The kubelet requires these values, so it reads them from private files.
  for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=$(mktemp -p "$STATE_DIRECTORY")
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
  done
  # crun rejects the hybrid cgroup hierarchy.
  if mountpoint --quiet /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
  for mount_point in $(findmnt --raw --noheadings --submounts --output TARGET /sys/fs/cgroup); do
    mount -o remount,bind,ro "$mount_point"
  done
}

# configure_network ADDRESS: for the interface `cluster`, with routes to the pods of every other host.
configure_network() {
  local index
  ip link set lo up
  ip address add "$1/24" dev cluster
  ip link set cluster up
  ip route add "$SERVICE_NETWORK.0/24" dev cluster
  for ((index = 1; index <= NODE_COUNT; index++)); do
    [[ $1 == "$NODE_NETWORK.$index" ]] || ip route add "$POD_NETWORK.$index.0/24" via "$NODE_NETWORK.$index"
  done
}

start_control_plane() {
  create_certificate ca /CN=e2e-ca -addext keyUsage=critical,keyCertSign
  create_certificate service-accounts /CN=service-accounts
  create_kubeconfig admin /O=system:masters/CN=admin
  create_kubeconfig manager /CN=system:kube-controller-manager
  create_kubeconfig scheduler /CN=system:kube-scheduler
  create_kubeconfig proxy /CN=system:kube-proxy
  start_daemon etcd etcd --data-dir etcd --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # No kube-proxy runs here, so the API server calls a webhook at its endpoints (--enable-aggregator-routing).
  start_daemon kube-apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --advertise-address "$CONTROL_PLANE_ADDRESS" --service-cluster-ip-range "$SERVICE_NETWORK.0/24" \
    --enable-aggregator-routing --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction \
    --client-ca-file ca.crt --tls-cert-file admin.crt --tls-private-key-file admin.key \
    --kubelet-client-certificate admin.crt --kubelet-client-key admin.key --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file service-accounts.crt \
    --service-account-signing-key-file service-accounts.key
  wait_until "the API server is ready" kubectl get --raw /readyz --request-timeout 10s
  start_daemon kube-controller-manager kube-controller-manager --kubeconfig manager.conf --secure-port 0 \
    --leader-elect=false --use-service-account-credentials --root-ca-file ca.crt \
    --service-account-private-key-file service-accounts.key --flex-volume-plugin-dir "$STATE_DIRECTORY/volume-plugins"
  start_daemon kube-scheduler kube-scheduler --kubeconfig scheduler.conf --secure-port 0 --leader-elect=false
}

# write_node_configuration INDEX: into the current directory. Containers run without cgroups.
write_node_configuration() {
  create_kubeconfig kubelet "/O=system:nodes/CN=system:node:node-$1"
  printf '#!/bin/sh\nexec crun --cgroup-manager=disabled "$@"\n' >runtime
  chmod +x runtime
  mkdir cni
  cat >cni/pods.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "$POD_NETWORK.$1.0/24"}
}]}
JSON
  cat >containerd.toml <<TOML
version = 2
root = "$PWD/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "pause:1"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    options = { BinaryName = "$PWD/runtime" }
TOML
  cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE_DIRECTORY/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: $PWD/volume-plugins
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
oomScoreAdj: 0
resolvConf: ""
# No server answers there. Without an address, the kubelet records an Event at every sync of a pod.
clusterDNS: [$SERVICE_NETWORK.10]
YAML
}

# start_node INDEX: runs in the node's own network, mount and UTS namespaces.
start_node() {
  local name=node-$1 archive
  mount --make-rshared /
  mount_tmpfs /run/containerd /run/netns /var/log /var/lib/cni /var/lib/kubelet
  hostname "$name"
  ip link add cluster type veth peer name "$name" netns 1
  nsenter --target 1 --net ip link set "$name" master cluster up
  configure_network "$NODE_NETWORK.$1"
  echo 1 >/proc/sys/net/ipv4/ip_forward

  mkdir "$name"
  cd "$name"
  write_node_configuration "$1"
  start_daemon "$name-containerd" containerd --config containerd.toml
  wait_until "containerd on $name answers" ctr version
  for archive in "$directory"/*.tar; do ctr --namespace k8s.io images import "$archive" >/dev/null; done
  start_daemon "$name-kubelet" kubelet --config kubelet.yaml --kubeconfig kubelet.conf --node-ip "$NODE_NETWORK.$1"
  start_daemon "$name-kube-proxy" kube-proxy --kubeconfig "$STATE_DIRECTORY/proxy.conf" --oom-score-adj 0 \
    --cluster-cidr "$POD_NETWORK.0.0/16" --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
    --conntrack-tcp-timeout-close-wait 0
}

# A new node keeps its not-ready taint for a moment after it turns Ready.
is_node_schedulable() {
  [[ $(kubectl get node "$1" --output 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

# run_in_cluster COMMAND [ARGUMENT...]: runs as PID 1, which reaps the orphans that containers leave.
run_in_cluster() {
  local index
  unset HTTP_PROXY HTTPS_PROXY http_proxy https_proxy
  export KUBECONFIG=$STATE_DIRECTORY/admin.conf
  mount_tmpfs /run "$STATE_DIRECTORY"
  protect_host
  # Without an address of its own, a bridge changes it whenever a port is added.
  ip link add cluster address 02:00:00:00:00:01 type bridge
  configure_network "$CONTROL_PLANE_ADDRESS"

  pushd "$STATE_DIRECTORY" >/dev/null
  start_control_plane
  for ((index = 1; index <= NODE_COUNT; index++)); do
    unshare --net --mount --uts "$script" --node "$directory" "$index"
  done
  popd >/dev/null
  for ((index = 1; index <= NODE_COUNT; index++)); do
    wait_until "node-$index is schedulable" is_node_schedulable "node-$index"
  done
  echo "$(kubelet --version) is running on $NODE_COUNT nodes"
  "$@"
}

script=$(realpath "$0")
case ${1:-} in
  --init)
    directory=$2
    run_in_cluster "${@:3}"
    ;;
  --node)
    directory=$2
    start_node "$3"
    ;;
  *)
    if (($# < 2)) || [[ ! -f $1/pause.tar ]]; then
      echo "usage: with-cluster.sh DIRECTORY COMMAND [ARGUMENT...], where DIRECTORY is the output of build-images.sh" >&2
      exit 2
    fi
    directory=$(realpath "$1")
    mkdir -p "$directory/logs"
    # unshare ignores SIGINT and SIGTERM while it waits, so this shell stays as its parent and takes it along.
    setpriv --pdeathsig KILL unshare --net --mount --pid --uts --ipc --mount-proc --kill-child \
      "$script" --init "$directory" "${@:2}"
    ;;
esac
