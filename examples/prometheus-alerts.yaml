# Prometheus rules. docs/is-it-helping.md says what to do about each.
groups:
  - name: vllm_accel
    rules:
      # The gauges are NaN while the server is idle, and NaN passes no comparison.
      - alert: SpeculationIsSlower
        expr: vllm_accel:estimated_speedup < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} decodes more slowly than it would with no speculation."
      - alert: OffTheFastPath
        expr: vllm_accel:fast_path_share < 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most decode steps of {{ $labels.model_name }} are off the fast path."
      - alert: DraftsAreRarelyAccepted
        expr: >-
          sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_total[10m]))
          / sum by (model_name) (rate(vllm:spec_decode_num_drafts_total[10m])) < 0.1
        for: 20m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model_name }} accepts under one draft in ten steps that verify some."
      - alert: RequestsArePreempted
        expr: sum by (model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.model_name }} is too small for its load."
