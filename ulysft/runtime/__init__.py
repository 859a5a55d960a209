"""The process and its machine: ranks, signals, the host, the compiler. Read `ranks` first."""
