# The first stage of docs/walkthrough.md. examples/build_facts.py makes the data.
output_dir: runs/facts
model:
  name: HuggingFaceTB/SmolLM2-135M
lora:
  r: 16
data:
  train: runs/facts.jsonl  # its `split` field holds some documents out
train:
  lr: 5e-4
  warmup_ratio: 0.1
  eval_every: 8
  keep_best: loss
