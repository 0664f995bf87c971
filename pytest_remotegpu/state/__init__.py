"""What this computer remembers between runs."""
