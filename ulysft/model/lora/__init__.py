"""LoRA adapters. Read `adapters` first."""
