#!/usr/bin/env bash
# Runs the contract tests and one simulated engine against another release of vLLM.
# It works on a copy of the sources in build/try-vllm, which is kept for a closer look.
set -euo pipefail

version=${1:?Give a release of vLLM, such as 0.37.0, or latest.}
cd "$(dirname "$0")/.."
trial=$PWD/build/try-vllm
rm -rf "$trial"
mkdir -p "$trial"
cp -r vllm_accel csrc tests examples pyproject.toml setup.py README.md LICENSE "$trial"
cd "$trial"

if [ "$version" = latest ]; then echo vllm; else echo "vllm==$version"; fi > overrides.txt
uv venv --python "${PYTHON:-python3}" .venv
export VIRTUAL_ENV=$trial/.venv PATH=$trial/.venv/bin:$PATH OMP_NUM_THREADS=1
uv pip install --overrides overrides.txt --editable '.[dev]'

minor_version_of() {
  python -c "from importlib.metadata import version; print(*version('$1').split('.')[:2], sep='.')"
}
uv pip install --no-deps --target .venv/share/vllm-accel/torch-npu \
  "torch-npu==$(minor_version_of torch).*"
sed -i "s/^VLLM_SERIES = .*/VLLM_SERIES = \"$(minor_version_of vllm)\"/" vllm_accel/compat/version.py

# The engine runs even after a broken contract, to show all that a port must mend.
status=0
vllm-accel simulate -- pytest tests/contract --continue-on-collection-errors || status=1
vllm-accel simulate -- pytest tests/device/test_eagle.py -m "not extended" --exitfirst \
  --device simulator --engine-logs=engine-logs || status=1
exit $status
