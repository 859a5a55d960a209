# A LoRA run that is small enough for a laptop's CPU. Several guides in the manual start from it.
output_dir: runs/quickstart
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  r: 16
data:
  train: examples/quickstart.jsonl  # The records whose `split` field is "test" are held out for evaluation.
train:
  lr: 1e-3
