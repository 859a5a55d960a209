"""files -> records -> examples -> store -> rows -> order -> this rank's slice. `corpus` and `stream` are the doors."""
