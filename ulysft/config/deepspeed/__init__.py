"""The DeepSpeed JSON: reading it, checking its keys, and filling in its "auto" values. Read `json_file` first."""
