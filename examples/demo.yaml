# The bundled example: small enough for a laptop's CPU.
output_dir: runs/demo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/demo.jsonl
train:
  sequence_parallel: node
  lr: 1e-4
