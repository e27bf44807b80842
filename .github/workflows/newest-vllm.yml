# Says early what the next port must mend. A failure here does not mean that main is broken.
name: newest-vllm

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:
    inputs:
      version:
        description: A release of vLLM, such as 0.37.0
        default: latest

permissions:
  contents: read

env:
  VLLM_NO_USAGE_STATS: "1"
  VLLM_HOST_IP: 127.0.0.1

jobs:
  try-vllm:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      VERSION: ${{ inputs.version || 'latest' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make try-vllm VERSION="$VERSION"
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: engine-logs
          path: build/try-vllm/engine-logs
