"""What a run stores: checkpoints, its folder, and exports. Read `format` first."""
