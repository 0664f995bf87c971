"""The steps of action.yml. The package above explains how they work together."""
