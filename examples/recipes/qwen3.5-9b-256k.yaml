# Full fine-tuning of Qwen3.5-9B's language model at 256K tokens, on one node with eight 80 GB GPUs.
# ulysft plan --config examples/recipes/qwen3.5-9b-256k.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: Qwen/Qwen3.5-9B
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 256Ki
train:
  global_batch_size: 8
