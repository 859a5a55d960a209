# Llama-3.1-8B at 128K tokens on one 80 GB GPU, full tuning. With lora.r=16, a 128 GB host is enough.
# ulysft plan --config examples/recipes/llama-8b-128k-one-gpu.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 256GB
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: data/train.jsonl
  seq_len: 128Ki
train:
  global_batch_size: 8
