"""SLURM scripts and the doctor. Read `slurm` or `doctor.runner` first."""
