# LoRA fine-tuning of gpt-oss-120b at 128K tokens, on one 80 GB GPU with 128 GiB of host memory.
# ulysft plan --config examples/recipes/gpt-oss-120b-128k-lora-one-gpu.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 128GiB
# The routed experts stay in MXFP4, and get adapters too.
model:
  name: openai/gpt-oss-120b
lora:
  r: 16
  target_modules: [all-linear, experts]
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 128Ki
