"""The agent's own process: it talks to the controller, and supervises the test processes.

Commands come from `server` on a live link. On the logs link, `static` makes them here with the
controller's own scheduler. Either way they go to the `supervisor`, which gets the machine ready and
passes each worker's commands to that `worker`'s thread. A worker has at most one `session`: a test
`process`, the queue of its tests, and what to report if it crashes or hangs.

The daemon decides nothing about who runs what. When a process dies it reports that, and waits for
the next command. All that it says goes into the journal.
"""
