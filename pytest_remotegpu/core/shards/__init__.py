"""How many machines a suite gets, and when each one is released.

A shard is one machine's share of a matrix entry, and has a slot in the fleet. `plan` chooses their
first number before anything is rented. On a `live` link the scheduler of `scheduling/` then hands
out the tests, `estimate` follows how much is left, and `autoscale` adds machines if that pays. On
the logs link the shards are `static`: each machine schedules its own files, and the controller only
checks that every test gets its result.
"""
