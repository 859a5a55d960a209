# Qwen3-30B-A3B at 256K tokens on one node of 8 x 80 GB, full tuning. The host holds the optimizer of all 128 experts.
# ulysft plan --config examples/recipes/qwen3-30b-a3b-256k.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
data:
  train: data/train.jsonl
  seq_len: 256Ki
train:
  global_batch_size: 8
  lr: 1e-5
  save_every: 2h
