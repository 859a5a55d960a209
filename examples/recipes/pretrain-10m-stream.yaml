# Pretrains a small Llama from random weights on a stream of 10M tokens. On eight GPUs, the run has 10 steps.
# ulysft plan --config examples/recipes/pretrain-10m-stream.yaml --gpus-per-node 8 --gpu-memory 80GB --host-memory 512GB
task: pretrain
model:
  name: HuggingFaceTB/SmolLM2-135M
  init: random
data:
  train: data/corpus/*.jsonl.zst  # Replace this with your own data.
  streaming: true
  seq_len: 2048
train:
  token_budget: 10M
  micro_batch_size: 64
  weight_decay: 0.1
