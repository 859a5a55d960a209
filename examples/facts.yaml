# The first stage of the walk-through: supervised fine-tuning with LoRA. examples/build_facts.py makes the data.
output_dir: runs/facts
model:
  name: HuggingFaceTB/SmolLM2-135M
lora:
  r: 16
data:
  train: runs/facts.jsonl  # The records whose `split` field is "test" are held out for evaluation.
train:
  lr: 5e-4
  warmup_ratio: 0.1
  eval_on_start: true
  eval_every: 8
  keep_best: loss
