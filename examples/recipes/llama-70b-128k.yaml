# Llama-3.1-70B at 128K tokens on 4 nodes of 8 x 80 GB, full tuning. `ulysft slurm` writes the job script.
# ulysft plan --config examples/recipes/llama-70b-128k.yaml --nodes 4 --gpus-per-node 8 --gpu-memory 80GB --host-memory 1TB
model:
  name: meta-llama/Llama-3.1-70B-Instruct
data:
  train: data/train.jsonl
  seq_len: 128Ki
train:
  sequence_parallel: node
  global_batch_size: 8
  lr: 1e-5
  save_every: 2h
