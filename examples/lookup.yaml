# Online GRPO on a task whose answers can be checked. See docs/guides/online-grpo.md.
task: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  r: 16
data:
  train: examples/lookup.jsonl
  transform: examples/lookup.py:make_prompt
  seq_len: 1024  # Several groups then pass through the model together.
grpo:
  reward: examples/lookup.py:reward
  num_generations: 8
sampling:
  max_new_tokens: 10
train:
  global_batch_size: 8  # These are prompts, so a step samples 64 rollouts.
  max_steps: 30
  lr: 2e-4
  eval_on_start: true
