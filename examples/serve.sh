#!/usr/bin/env bash
# Serve SmolLM2 with `auto` and the example drafter: on an NPU or a GPU, or else on a simulated NPU.
# Usage: serve.sh [PORT], with vllm_accel's environment active. `make serve` does both.
set -euo pipefail
cd "$(dirname "$0")/.."
port=${1:-8000}
model=HuggingFaceTB/SmolLM2-135M-Instruct
speculation='"method": "auto", "model": "examples/smollm2-eagle"'
command=(vllm serve "$model" --host 127.0.0.1 --port "$port")

if ! python -c 'import sys, vllm_accel; sys.exit(vllm_accel.register() is None)'; then
  # Every graph is captured on the CPU, so small limits keep the start short.
  speculation+=', "num_speculative_tokens": 3'
  command=(vllm-accel simulate -- "${command[@]}" --max-model-len 512 --max-num-seqs 2
    --max-num-batched-tokens 64 --kv-cache-memory-bytes 64M
    --kernel-config.enable_jit_warmup=false)
fi
command+=(--speculative-config "{$speculation}")

announce() {
  local url=http://127.0.0.1:$port
  until python -c 'import sys, urllib.request as r
r.build_opener(r.ProxyHandler({})).open(sys.argv[1])' "$url/health" 2>/dev/null; do
    sleep 2
    kill -0 $$ 2>/dev/null || return 0
  done
  cat <<TEXT

The server is ready. Try:

curl $url/v1/chat/completions -H 'Content-Type: application/json' -d '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16, "temperature": 0}'

TEXT
}

announce &
exec "${command[@]}"
