name: CI

on:
  push:
    branches: [main]
    tags: ["v[0-9]*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # scripts/setup takes this torch instead of the one with gigabytes of CUDA libraries.
      - run: python -m pip install 'torch==2.10.*' --index-url https://download.pytorch.org/whl/cpu
      # Each release of clippy brings new warnings, which are errors here.
      - run: rustup toolchain install 1.95 --profile minimal -c clippy -c rustfmt && rustup default 1.95
      - run: scripts/test

  # scripts/test has a quicker check. This one builds each crate alone, as a registry's user would.
  crates:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: cargo package --locked -p ferrogemm -p ferrogemm-checkpoint -p ferrogemm-cli -p ferrogemm-trace

  # scripts/test builds the extension for debugging. This one is built as it is shipped.
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the wheel
        run: |
          python -m pip install 'maturin[zig]>=1.9.4,<2'
          maturin build --locked --release --zig --compatibility manylinux_2_28 --out dist
      - name: Install it, and compare its version with the tag
        run: |
          wheels=(dist/*.whl)
          python -m pip install "${wheels[0]}[nvrtc]"
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            test "$(ferrogemm --version)" = "ferrogemm ${GITHUB_REF_NAME#v}"
          fi
          ferrogemm doctor
      - uses: actions/upload-artifact@v4
        if: github.ref_type == 'tag'
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error
