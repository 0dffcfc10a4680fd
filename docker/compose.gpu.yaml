# Add to any set-up: docker compose -f compose.yaml -f compose.gpu.yaml up
# Without the cluster profile, the api service runs an embedded worker.
x-gpu: &gpu
  build:
    args:
      GPU_EXTRA: "[gpu]"
  deploy:
    resources:
      reservations:
        # `count: 1` would give every container GPU 0. The workers divide the GPUs through lock files in /data.
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  api: *gpu
  worker: *gpu
