"""The routed experts of a mixture-of-experts layer, and their routers. Read `slices` first, and then `packed`."""
