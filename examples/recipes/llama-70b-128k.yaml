# Full fine-tuning of Llama-3.1-70B at 128K tokens, on four nodes with eight 80 GB GPUs each.
# ulysft plan --config examples/recipes/llama-70b-128k.yaml --nodes 4 --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
# To write a SLURM script for this run, use `ulysft slurm`. See docs/guides/slurm.md.
model:
  name: meta-llama/Llama-3.1-70B-Instruct
data:
  train: data/train.jsonl  # Replace this with your own data.
  seq_len: 128Ki
train:
  sequence_parallel: node  # The eight GPUs of a node divide each row among themselves.
  global_batch_size: 8
  lr: 1e-5
  save_every: 2h
