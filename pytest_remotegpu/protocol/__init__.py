"""What the controller and the agent say to each other. Python 3.9+, standard library only.

    controller --- spec, commands --->  daemon  --- runner.Order, Batch --->  test process
               <------- events -------          <------ runner.Message -----

Every message is a JSON object on one line, and is declared here as a `TypedDict`, so mypy checks
both ends. One key names its kind: `do` for a command, `t` for anything that flows back. Each
receiver has one handler per kind, and treats an unknown kind as an error.

Events are appended to the machine's `journal`, which the links carry. On the one-way `logs` link
the journal is cut into `frames`. A machine is untrusted, so for the controller these types are only
claims: `core/decode.py` checks every value.
"""
