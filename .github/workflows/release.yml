# Publishes the image, the chart and the command line. docs/install.md lists the variables that it needs.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REGISTRY_USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}

jobs:
  names:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
      charts: ${{ steps.names.outputs.charts }}
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - name: Check the tag against the crate and the chart
        id: names
        env:
          IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY || github.repository }}
          CHART_REPOSITORY: ${{ vars.CHART_REPOSITORY || format('{0}/charts', github.repository_owner) }}
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY to the host of your registry}"
          version=${GITHUB_REF_NAME#v}
          expect() { grep -qxF "$2" "$1" || { echo "::error file=$1::the tag needs the line $2"; exit 1; }; }
          expect Cargo.toml "version = \"$version\""
          expect charts/gracedelete/Chart.yaml "version: $version"
          expect charts/gracedelete/Chart.yaml "appVersion: $version"
          {
            echo "version=$version"
            echo "image=$REGISTRY/${IMAGE_REPOSITORY,,}"
            echo "charts=oci://$REGISTRY/${CHART_REPOSITORY,,}"
          } >>"$GITHUB_OUTPUT"

  # The image's one file is also the command line for Linux.
  linux:
    needs: names
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions: {contents: read, packages: write}
    env:
      TAGGED: ${{ needs.names.outputs.image }}:${{ needs.names.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - name: Build, and see it start
        run: |
          docker build --tag "$TAGGED" --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --read-only --network none "$TAGGED" --help
      - name: Push
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "$REGISTRY" --username "$REGISTRY_USERNAME" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$TAGGED"
      - name: Copy the binary out of the image
        run: docker cp "$(docker create "$TAGGED"):/usr/local/bin/gracedelete" gracedelete
      - uses: actions/upload-artifact@v7
        with:
          name: linux-${{ matrix.arch }}
          path: gracedelete
          if-no-files-found: error

  macos:
    needs: names
    strategy:
      matrix:
        include:
          - {arch: amd64, target: x86_64-apple-darwin}
          - {arch: arm64, target: aarch64-apple-darwin}
    runs-on: macos-15
    timeout-minutes: 45
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - uses: ./.github/actions/install-rust
      - name: Build
        run: |
          rustup target add "$TARGET"
          cargo build --release --locked --bin gracedelete --target "$TARGET"
      - uses: actions/upload-artifact@v7
        with:
          name: darwin-${{ matrix.arch }}
          path: target/${{ matrix.target }}/release/gracedelete
          if-no-files-found: error

  # The version's own tag, the chart and the release appear only once everything has been built.
  publish:
    needs: [names, linux, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions: {contents: write, packages: write}
    env:
      VERSION: ${{ needs.names.outputs.version }}
      IMAGE: ${{ needs.names.outputs.image }}
      CHARTS: ${{ needs.names.outputs.charts }}
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v8
        with: {path: binaries}
      - name: Archive each command line under both names
        run: |
          mkdir dist
          for directory in binaries/*; do
            # An artifact does not keep file modes.
            chmod +x "$directory/gracedelete"
            ln "$directory/gracedelete" "$directory/kubectl-gracedelete"
            cp LICENSE "$directory"
            tar -czf "dist/gracedelete-$VERSION-${directory##*/}.tar.gz" -C "$directory" gracedelete kubectl-gracedelete LICENSE
          done
      - name: Package the chart, with the image as its default
        run: |
          sed -i "s|^  repository: gracedelete\$|  repository: $IMAGE|" charts/gracedelete/values.yaml
          helm package charts/gracedelete --destination dist
          manifests=$(helm template gracedelete "dist/gracedelete-$VERSION.tgz")
          grep -F "image: \"$IMAGE:$VERSION\"" <<<"$manifests"
      - name: Push the image for both architectures, and the chart
        env:
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "$REGISTRY" --username "$REGISTRY_USERNAME" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-{amd64,arm64}
          helm registry login "$REGISTRY" --username "$REGISTRY_USERNAME" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm push "dist/gracedelete-$VERSION.tgz" "$CHARTS"
      - name: Create the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum gracedelete-* >SHA256SUMS
          flags=(--verify-tag --notes "Image: \`$IMAGE:$VERSION\`. Chart: \`$CHARTS/gracedelete\`.")
          [[ $VERSION != *-* ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" gracedelete-* SHA256SUMS
