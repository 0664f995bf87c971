"""Links carry the agent to a machine, and its journal back. Only here do transports differ.

The engine has one `Link` for each machine. It reads on a thread of its own, validates each record,
and posts batches of them to the engine, which must acknowledge a batch before many more are read.
Records are numbered, so a repeated one is dropped and a missing one is never skipped.

`StreamLink` is the live, two-way link. It talks to the agent over the stdin and stdout of a process
on the machine: a command such as `ssh` (`connection.py`), or a process behind the machine's HTTP
gateway (`tunnel.py`). Each connection first sends the agent's source. The agent answers with how
many commands and upload bytes it has, and the link asks for the next record that it needs. So a
broken connection is simply opened again. Heartbeats tell a frozen connection from a quiet one.

`LogsLink` is one-way. The agent and its job travel in the request that creates the machine
(`bundle.py`), and the journal comes back as frames in the machine's log, which is polled.
`decoding.py` reads both encodings.
"""
