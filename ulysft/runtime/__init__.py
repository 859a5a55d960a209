"""One process and its machine: the environment, the host's resources, safe writes, checksums and locks."""
