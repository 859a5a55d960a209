# LoRA fine-tuning of Llama-3.1-8B at 1M tokens, on one 80 GB GPU with 128 GB of host memory.
# ulysft plan --config examples/recipes/llama-8b-1m-lora-one-gpu.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 128GB
# To fit in that memory, the run automatically recomputes most layers in the backward pass.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  # Extends the context to 1M tokens with Llama's own RoPE scaling: 128 times the 8,192 positions of its pretraining.
  rope: {rope_type: llama3, factor: 128}
lora:
  r: 16
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 1Mi
