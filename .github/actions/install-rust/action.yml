name: Install Rust
description: Makes the rust-version in Cargo.toml the default toolchain, with clippy and rustfmt.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        rustup default "$version"
