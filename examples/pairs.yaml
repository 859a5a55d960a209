# A larger DPO example, which docs/guides/dpo.md describes. Create its data first:
#     python examples/build_trees.py pairs --out runs/pairs.jsonl
task: dpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  r: 8
data:
  train: runs/pairs.jsonl
  eval_fraction: 0.25
  share_context: tree
  seq_len: 1024
train:
  lr: 2e-4
