"""`ulysft import`: translates a recipe, which is an Axolotl or TRL YAML file, into our settings. Read `importer` first.

`translation` has the two classes that every other module uses. Nothing here imports torch or uses the network.
"""
