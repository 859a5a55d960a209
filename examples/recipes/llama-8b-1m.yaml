# Full fine-tuning of Llama-3.1-8B at 1M tokens, on one node with eight 80 GB GPUs.
# ulysft plan --config examples/recipes/llama-8b-1m.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  # Extends the context to 1M tokens with Llama's own RoPE scaling: 128 times the 8,192 positions of its pretraining.
  rope: {rope_type: llama3, factor: 128}
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 1Mi
train:
  save_every: 1h
