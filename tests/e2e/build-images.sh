#!/usr/bin/env bash
# Builds the images of the end-to-end tests with buildah and no registry. Needs root.
#
#   build-images.sh OUTPUT_DIRECTORY
#
# gracedelete.tar is the project's Dockerfile, with this machine's toolchain in place of the builder's base
# image. CARGO_PROFILE_* variables apply to that build, and its target directory is OUTPUT_DIRECTORY/target.
# busybox.tar and pause.tar hold /bin/busybox.
set -euo pipefail

mkdir -p "${1:?usage: build-images.sh OUTPUT_DIRECTORY}/target"
output_directory=$(realpath "$1")
cd "$(dirname "$0")/../.."

work_directory=$(mktemp -d)
trap 'rm -rf --one-file-system "$work_directory"' EXIT
buildah=(buildah --root "$work_directory/storage" --runroot "$work_directory/run" --storage-driver vfs)

# create_image NAME ROOT_DIRECTORY [OPTION...]: the options are those of `buildah config`.
create_image() {
  local container
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" copy --quiet "$container" "$2" /
  "${buildah[@]}" config "${@:3}" "$container"
  "${buildah[@]}" commit --quiet "$container" "$1" >/dev/null
}

# export_image NAME TAG
export_image() {
  rm -f "$output_directory/$1.tar"
  "${buildah[@]}" push --quiet "$1" "docker-archive:$output_directory/$1.tar:$1:$2"
}

build_busybox_images() {
  local root=$work_directory/busybox applet
  install -D /bin/busybox "$root/bin/busybox"
  install -d -m 1777 "$root/tmp"
  for applet in $(/bin/busybox --list); do
    [[ $applet == busybox ]] || ln -s busybox "$root/bin/$applet"
  done
  create_image busybox "$root" --env PATH=/bin
  create_image pause "$root" --cmd "/bin/sleep inf"
  export_image busybox 1
  export_image pause 1
}

build_gracedelete_image() {
  local root=$work_directory/toolchain cargo_home=${CARGO_HOME:-$HOME/.cargo} sysroot name path profile=() volumes=()
  sysroot=$(rustc --print sysroot)
  # The base holds only the links into /usr. The compilers and the downloaded crates are mounted.
  install -d -m 1777 "$root/tmp"
  find / -maxdepth 1 -type l -lname 'usr/*' -exec cp --no-dereference --target-directory="$root" {} +
  for name in "${!CARGO_PROFILE_@}"; do profile+=(--env "$name=${!name}"); done
  create_image toolchain "$root" "${profile[@]}" --env "PATH=$sysroot/bin:/usr/local/bin:/usr/bin" \
    --env "CARGO_HOME=$cargo_home" --env CARGO_NET_OFFLINE=true
  for path in /usr /opt /etc/alternatives /etc/ld.so.cache "$sysroot"; do volumes+=(--volume "$path:$path:ro"); done
  cargo fetch --locked --quiet
  "${buildah[@]}" build --isolation chroot --pull-never --from toolchain --tag gracedelete "${volumes[@]}" \
    --volume "$cargo_home:$cargo_home" --volume "$output_directory/target:/src/target" .
  export_image gracedelete e2e
}

build_busybox_images
build_gracedelete_image
