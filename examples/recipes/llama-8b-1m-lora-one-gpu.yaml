# Llama-3.1-8B at 1M tokens on one 80 GB GPU with 128 GiB of host memory, LoRA. Most layers are recomputed to fit.
# ulysft plan --config examples/recipes/llama-8b-1m-lora-one-gpu.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 128GB
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  rope: {rope_type: llama3, factor: 128}
lora:
  r: 16
data:
  train: data/train.jsonl
  seq_len: 1Mi
