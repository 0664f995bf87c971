"""What the plugins that run on this side need, such as those of VS Code and PyCharm."""
