#!/usr/bin/env bash
# Builds the image and runs the end-to-end tests on a throwaway cluster, without Docker. Needs root, Debian's
# apt-get, Rust and micromamba, and installs the rest.
#
#   tests/e2e/run.sh [TEST_FILTER...]
#
# KUBEBUILDER_ASSETS names a directory with another Kubernetes, including kubelet and kube-proxy. Programs that
# it lacks come from conda-forge. Images and logs go to target/e2e.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly TEST_TIMEOUT=20m
readonly DEBIAN_PACKAGES=(buildah busybox-static conntrack containerd containernetworking-plugins crun iproute2 iptables openssl)
kubernetes_version=${GRACEDELETE_TEST_KUBERNETES:-1.34.3}
# tests/harness/tools.rs installs the same packages into this directory, under the same lock.
cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/gracedelete
tools_directory=$cache_directory/$kubernetes_version

install_debian_packages() {
  local installed_count
  installed_count=$(dpkg-query --status "${DEBIAN_PACKAGES[@]}" 2>/dev/null | grep -c '^Status: .* installed$' || true)
  ((installed_count < ${#DEBIAN_PACKAGES[@]})) || return 0
  apt-get -qq update
  # Debian's containerd conflicts with Docker's. --no-remove makes that an error.
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-remove --no-install-recommends "${DEBIAN_PACKAGES[@]}" >/dev/null
}

install_kubernetes() {
  [[ ! -x $tools_directory/bin/kubelet ]] || return 0
  mkdir -p "$cache_directory"
  flock "$cache_directory/lock" micromamba create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$tools_directory" "kubernetes-"{server,client}"=$kubernetes_version" etcd kubernetes-helm
}

if ((EUID != 0)); then
  echo "$0 needs root to create namespaces and run containers" >&2
  exit 1
fi
install_debian_packages
install_kubernetes
tests/e2e/build-images.sh target/e2e
# The cluster's network has no route to a registry.
cargo test --locked --test e2e --no-run

PATH=${KUBEBUILDER_ASSETS:+$(realpath "$KUBEBUILDER_ASSETS"):}$tools_directory/bin:$PATH
export GRACEDELETE_E2E_CONTEXT=gracedelete-e2e GRACEDELETE_E2E_IMAGE=gracedelete:e2e
exec tests/e2e/with-cluster.sh target/e2e timeout --foreground "$TEST_TIMEOUT" cargo test --frozen --test e2e -- "$@"
