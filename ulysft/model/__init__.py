"""A Hugging Face model, run on slices of long rows. Read `decoder` first, then `layer`."""
