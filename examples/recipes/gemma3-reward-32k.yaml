# Trains a reward model from Gemma 3 12B with LoRA, at 32K tokens, on one 80 GB GPU.
# ulysft plan --config examples/recipes/gemma3-reward-32k.yaml --gpus-per-node 1 --gpu-memory 80GB --host-memory 128GB
task: reward
model:
  name: google/gemma-3-12b-it
lora:
  r: 16
data:
  train: data/pairs.jsonl  # Replace this with your own data.
  eval_fraction: 0.02
  seq_len: 32Ki
train:
  global_batch_size: 8
