# Full fine-tuning of Llama-3.1-8B at 128K tokens, on one 80 GB GPU.
# ulysft plan --config examples/recipes/llama-8b-128k-one-gpu.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 256GB
# The full fine-tune needs a host with 256 GB of memory. With lora.r=16, 128 GB is enough.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 128Ki
train:
  global_batch_size: 8
