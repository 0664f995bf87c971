"""What a run adds in GitHub Actions, and what the steps in `cli/action/` need of GitHub."""
