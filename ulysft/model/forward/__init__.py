"""The forward and backward schedule of the layers and the output head. Read `decoder` first, and then `layer`."""
