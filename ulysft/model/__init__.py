"""A Hugging Face model, run on slices of long rows. `loading` makes one and `decoder.LongModel` runs it."""
