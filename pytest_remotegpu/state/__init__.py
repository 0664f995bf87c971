"""What this computer remembers between runs. Each module but `jsondata.py` is one store on disk.

    Module         Holds                                    Where
    ledger.py      the machines that a run tried to rent    state folder, runs/
    warm_pool.py   kept machines, with their SSH keys       state folder, kept/
    detached.py    a detached run's journal and report      state folder, detached/
    spending.py    each run's result and cost               state folder, spending/
    hosts.py       how hosts did in earlier runs            cache folder, hosts.jsonl
    durations.py   how long each test took                  pytest's cache

The ledger lets a later run destroy a dead run's machines, so nothing is rented if it cannot be
written. The last three stores only inform or guide: a run skips what it cannot read in them, and
goes on if it cannot write them.

Several runs may use a store at once. In the state folder, each run or kept machine has files of its
own, and its user holds a lock on them. The system frees that lock when a process dies, which is how
other processes tell a dead run from a live one.

Every format has a version, and what an earlier release stored must stay readable; tests/data/ has
samples. `jsondata.py` converts dataclasses to JSON and back, for the stores that need it.
"""
