"""Samples completions from the model that is being trained, in this job or on a server. Read `base` first."""
