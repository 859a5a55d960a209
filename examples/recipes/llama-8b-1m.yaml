# Llama-3.1-8B at 1M tokens on one node of 8 x 80 GB, full tuning.
# ulysft plan --config examples/recipes/llama-8b-1m.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  # Its own scaling with a larger factor, which multiplies the 8,192 positions that it was first trained on.
  rope: {rope_type: llama3, factor: 128}
data:
  train: data/train.jsonl
  seq_len: 1Mi
train:
  save_every: 1h
