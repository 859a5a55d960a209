# The second stage of the walk-through: DPO, which continues from the best adapter of the first stage.
output_dir: runs/facts-dpo
task: dpo
dpo:
  sft_weight: 1.0
model:
  adapter: runs/facts/best
data:
  train: runs/facts-pairs.jsonl
  share_context: tree  # A document is computed once for all its pairs.
train:
  lr: 1e-4
  eval_every: 8
  keep_best: loss
  patience: 2
