"""Generated projects, each run by plain pytest and through the real agent, and the two compared.

`python -m tests.differential FIRST LAST` runs a range of seeds, and `... SEED` shows one project.
"""
