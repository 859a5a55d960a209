# docs/traces.md. First: python examples/build_trees.py rollouts --out runs/rollouts.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/rollouts.jsonl
  share_context: tree
  seq_len: 1024
train:
  lr: 1e-4
