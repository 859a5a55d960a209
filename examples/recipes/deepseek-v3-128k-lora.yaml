# LoRA fine-tuning of DeepSeek-V3.1 at 128K tokens, on eight 80 GB GPUs with 1 TiB of host memory.
# ulysft plan --config examples/recipes/deepseek-v3-128k-lora.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TiB
# The routed experts stay in FP8, and get adapters too.
model:
  name: deepseek-ai/DeepSeek-V3.1
lora:
  r: 16
  target_modules: [all-linear, experts]
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 128Ki
