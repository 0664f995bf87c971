"""What a run adds in GitHub Actions, and the steps of the action."""
