name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  VLLM_NO_USAGE_STATS: "1"
  VLLM_HOST_IP: 127.0.0.1

jobs:
  simulator:
    strategy:
      fail-fast: false
      matrix:
        # The first includes `make test-device DEVICE=simulator`. The second has the rest of what a
        # real device runs, and the installs.
        target: [test, test-extended]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make doctor DEVICE=simulator
      - run: make ${{ matrix.target }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: engine-logs-${{ matrix.target }}
          path: build/engine-logs
