"""Reads the user's project, without running any of it: what to send, and how to install it.

What to send. A live link uploads the working tree (`worktree`) with a small git repository
(`repository`). The logs link clones a pushed commit (`commit`). `gaps` names what looks present in
either and is not.

How to install. `recipe.make_recipe` is the entry point, and goes through these steps:

1. `metadata` finds the project, and reads what its files declare. `tox` reads tox's files.
2. `selection` picks the extras, groups and requirements files that the tests need on a GPU.
3. `environments` and `conda` look for a tool that owns the project's environment, such as uv or
   pixi, and `locks` reads what that tool would install. Without one, pip installs into the
   image's Python. `install` writes the pip commands, and `tools` those that fetch a missing tool.
4. `frameworks` and `interpreter` derive the image, the CUDA version and the Python from that.
5. `checks` refuses what is sure to fail on a machine, and warns of what may.

The result is plain data and shell commands. The agent runs them, and detects nothing itself.
"""
