output_dir: /tmp/format_1/chats/run
ds_config: zero3_ulysses
task: sft
model:
  name: /tmp/format_1/model
  tokenizer: /tmp/format_1/chats/tokenizer
  init: pretrained
  attention: auto
  rope: null
  load_in_4bit: false
lora:
  r: 0
  alpha: 32.0
  dropout: 0.0
  target_modules: all-linear
  modules_to_save: []
data:
  train: /tmp/format_1/chats/data.jsonl
  eval: null
  eval_fraction: 0.0
  columns: {}
  seq_len: null
  marker: '### Answer:'
  prompt_marker: null
  packing: true
  share_context: false
  shuffle: true
  overlong: error
  bad_records: error
  streaming: false
  stride: null
  cache_dir: /tmp/format_1/chats/cache
train:
  epochs: 1.0
  max_steps: 6
  token_budget: null
  micro_batch_size: 1
  grad_accum: 1
  global_batch_size: 2
  sequence_parallel: 1
  precision: fp32
  lr: 0.01
  lr_schedule: cosine
  min_lr_ratio: 0.0
  warmup_ratio: 0.03
  warmup_steps: null
  warmup_curve: linear
  adam_betas:
  - 0.9
  - 0.999
  adam_eps: 1.0e-08
  weight_decay: 0.1
  max_grad_norm: 1.0
  seed: 0
  eval_every: null
  save_every: 3
  keep_checkpoints: 2
  timeout: 1h
  resume: auto
memory:
  tile: 32768
  head_groups: 1
  keep_attention: true
  offload_activations: false
  check: true
