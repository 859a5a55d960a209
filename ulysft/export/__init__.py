"""Turns a checkpoint into a Hugging Face folder. Read `exporter` first.

`exporter` writes the folder. For a full model it takes the tensors from `FullModelExporter`, which reads the pretrained
files through `BaseWeights`, and maps between the model's names and the files' keys with `StateDictAdapter`.

A *name* is what the loaded model calls a parameter, and a *key* is what a weight file calls a tensor. The *base* is the
pretrained model that the run began from.
"""
