# Gives the parties of compose.yaml the host's NVIDIA GPUs. The image must have CUDA's torch.
x-gpu: &gpu
  # Some Compose programs ignore `devices`. A party without its card then stops, and says so.
  environment: {DEVICE: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  server: *gpu
  client-0: *gpu
  client-1: *gpu
  client-2: *gpu
  client-3: *gpu
  client-4: *gpu
