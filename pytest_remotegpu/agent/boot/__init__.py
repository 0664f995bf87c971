"""What a rented container runs from its start command, before there is an agent.

These modules are joined into one program, so no two of them may define the same name.
"""
