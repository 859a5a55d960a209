"""The files of a pretrained model: its config, tokenizer, adapter and weights. Read `model_config` first."""
