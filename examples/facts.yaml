# The walk-through of docs/walkthrough.md. examples/build_facts.py makes the data.
output_dir: runs/facts
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: runs/facts.jsonl  # its `split` field holds some documents out
train:
  lr: 1e-4
  warmup_ratio: 0.1
