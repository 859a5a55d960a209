output_dir: /tmp/f35d483/stream
ds_config: zero3_ulysses
task: pretrain
dpo:
  beta: 0.1
  loss: sigmoid
  sft_weight: 0.0
  reference: null
model:
  name: /tmp/f35d483/model
  revision: null
  adapter: null
  tokenizer: null
  add_tokens: []
  chat_template: null
  init: pretrained
  attention: auto
  rope: null
  config: {}
  load_in_4bit: false
  freeze: null
lora:
  r: 0
  alpha: 32.0
  use_rslora: false
  dropout: 0.0
  target_modules: all-linear
  modules_to_save: []
data:
  train: /tmp/f35d483/documents.jsonl
  weights: null
  eval: null
  eval_fraction: 0.0
  columns: {}
  ignore_fields: []
  turns: auto
  encoding: null
  seq_len: 16
  marker: '### Answer:'
  prompt_marker: null
  packing: true
  share_context: false
  repeated_turns: each
  shuffle: true
  overlong: error
  bad_records: error
  streaming: true
  stride: null
  cache_dir: /tmp/f35d483/cache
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
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  eval_every: null
  save_every: 3
  keep_checkpoints: 2
  keep_best: null
  patience: null
  report_to:
  - tensorboard
  timeout: 1h
  resume: auto
memory:
  tile: 32768
  head_groups: 1
  split_heads: true
  keep_attention: true
  recompute_layers: false
  fuse: false
  offload_activations: false
  check: true
