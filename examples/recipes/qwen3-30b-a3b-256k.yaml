# Full fine-tuning of Qwen3-30B-A3B at 256K tokens, on one node with eight 80 GB GPUs.
# ulysft plan --config examples/recipes/qwen3-30b-a3b-256k.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
# All 128 experts of each layer are trained.
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 256Ki
train:
  global_batch_size: 8
  lr: 1e-5
  save_every: 2h
