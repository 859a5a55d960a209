# Qwen3.5-9B at 256K tokens on one node of 8 x 80 GB, full tuning of the language model.
# ulysft plan --config examples/recipes/qwen3.5-9b-256k.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: Qwen/Qwen3.5-9B
data:
  train: data/train.jsonl
  seq_len: 256Ki
train:
  global_batch_size: 8
