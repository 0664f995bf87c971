"""What runs in the project's Python: the fork server, and each test process's pytest plugins.

The `forkserver` starts pytest once, and forks a test process for each order. In that process pytest
goes on as usual, with the user's arguments: it loads the conftests and collects the whole suite.
`plugin` then takes the place of pytest's own loop, and runs the tests that the daemon sends. The
`recorder` gathers their reports, and `serialize` turns them into plain data.

Where there are several workers, `xdist` tells other plugins so, and `ties` says which tests must
not be separated. `memory` and `cuda` tell when the process must be replaced. `output_files` and
`reporters` serve other plugins' files. Every use of a private name of pytest or of a plugin is in
`compat`.
"""
