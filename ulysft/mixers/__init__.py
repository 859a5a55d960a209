"""Token mixers. A mixer is a place in a layer where tokens meet, such as attention or a recurrent scan.

Read `base` first, which defines what a kind of mixer must know, and then `registry`, which lists the kinds. The rest of
the package imports only the modules at this level, and never those of a particular kind.
"""
