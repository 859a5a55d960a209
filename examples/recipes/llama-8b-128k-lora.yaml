# LoRA fine-tuning of Llama-3.1-8B at 128K tokens, on one node with eight 80 GB GPUs.
# ulysft plan --config examples/recipes/llama-8b-128k-lora.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: meta-llama/Llama-3.1-8B-Instruct
lora:
  r: 16
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 128Ki
train:
  global_batch_size: 8
