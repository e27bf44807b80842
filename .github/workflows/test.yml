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
      # Ends with `make test-device DEVICE=simulator` and the lowering of the kernels it launched.
      - run: make test
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: engine-logs-simulator
          path: build/engine-logs
