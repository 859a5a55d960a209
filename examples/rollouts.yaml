# Trains on rollouts that share their first turns. See docs/guides/agent-traces.md.
# Create the data first: python examples/build_trees.py rollouts --out runs/rollouts.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/rollouts.jsonl
  share_context: tree
  seq_len: 1024
train:
  lr: 1e-4
