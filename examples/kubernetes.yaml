# One replica for each device. docs/deploying.md explains the probes and the roll-back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  # A rollout counts as stuck after this long, so it must exceed the start-up probe's limit.
  progressDeadlineSeconds: 1500
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # A Service named `vllm` would set VLLM_PORT, which vLLM reads as one of its own settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: server
          image: vllm-accel:0.2.0 # an image of yours that has vllm_accel installed
          command: [vllm, serve]
          args:
            - Qwen/Qwen3.5-9B
            - --host=0.0.0.0 # the pod's own address, for the probes and the Service
            - --max-num-seqs=64
            - --shutdown-timeout=60
            - '--speculative-config={"method": "auto"}'
            # For stock vLLM, use this line instead, and set VLLM_PLUGINS below.
            # - '--speculative-config={"method": "mtp", "num_speculative_tokens": 3}'
          env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            # - {name: VLLM_PLUGINS, value: ""}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits:
              nvidia.com/gpu: 1 # on Ascend, huawei.com/Ascend910
          # The port opens after download, compilation and capture. This allows 20 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # A persistent volume here also spares each new pod the download and the compilation.
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
