"""What the controller and the agent say to each other. Python 3.9+, standard library only."""
