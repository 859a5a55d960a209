# QLoRA fine-tuning of Qwen3-30B-A3B at 64K tokens, on one 24 GB GPU with 64 GiB of host memory.
# ulysft plan --config examples/recipes/qwen3-30b-a3b-64k-qlora-one-gpu.yaml --gpus-per-node 1 --gpu rtx4090 --gpu-memory 24GB --host-memory 64GiB
# The routed experts are quantized to NF4 as they load, and get adapters too. This needs the `qlora` extra.
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
  load_in_4bit: true
lora:
  r: 16
  target_modules: [all-linear, experts]
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 64Ki
