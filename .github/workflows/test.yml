name: Test

on: [push, pull_request]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - uses: ./.github/actions/install-rust
      - uses: mamba-org/setup-micromamba@v3
        with: {init-shell: none}
      - run: .ci/check

  end-to-end:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      GRACEDELETE_E2E_CONTEXT: kind-gracedelete-e2e
      GRACEDELETE_E2E_IMAGE: gracedelete:e2e
    steps:
      - uses: actions/checkout@v7
        with: {persist-credentials: false}
      - uses: ./.github/actions/install-rust
      - name: Build the image
        run: docker build --tag "$GRACEDELETE_E2E_IMAGE" .
      # The runner's image has kind, kubectl and helm.
      - name: Create the cluster
        run: |
          export KUBECONFIG=$RUNNER_TEMP/kubeconfig
          echo "KUBECONFIG=$KUBECONFIG" >>"$GITHUB_ENV"
          kind create cluster --config tests/e2e/kind.yaml
          kind load docker-image --name gracedelete-e2e "$GRACEDELETE_E2E_IMAGE"
          kubectl wait --for=condition=Ready nodes --all --timeout=5m
      - run: cargo test --locked --test e2e
