train:
  max_steps: 6
  global_batch_size: 2
  save_every: 2
  keep_checkpoints: 3
  lr: 0.01
