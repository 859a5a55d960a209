# LoRA fine-tuning of Kimi K2.5 at 256K tokens, on eight 80 GB GPUs with 1.5 TiB of host memory.
# ulysft plan --config examples/recipes/kimi-k2.5-256k-lora.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1.5TiB
# The routed experts stay in INT4, and get adapters too. This needs the `int4` extra.
model:
  name: moonshotai/Kimi-K2.5
lora:
  r: 16
  target_modules: [all-linear, experts]
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 256Ki
