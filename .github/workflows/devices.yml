# These runners are our own machines, so no pull request starts this workflow: only people who may
# write to the repository can push to main or run it by hand. A fork can still propose a workflow
# of its own, so also require approval for all outside contributors in the Actions settings.
name: devices

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

env:
  VLLM_NO_USAGE_STATS: "1"
  VLLM_HOST_IP: 127.0.0.1

jobs:
  device:
    strategy:
      fail-fast: false
      matrix:
        device: [cuda, npu]
    # An NPU runner's service must be started with CANN's set_env.sh sourced.
    runs-on: [self-hosted, linux, "${{ matrix.device }}"]
    timeout-minutes: 120
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # Fails at once, with the cause, if the device is missing.
      - run: make doctor DEVICE="$DEVICE"
      - run: make test-device DEVICE="$DEVICE"
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: engine-logs-${{ matrix.device }}
          path: build/engine-logs
