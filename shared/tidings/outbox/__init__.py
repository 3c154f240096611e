"""The sending end of a hop: rows wait here until their receiver has confirmed them.

No statement here joins a batch to the table. Under stale statistics the planner may do that by
comparing every row with every other, so rows are named by `id = any()` or `ctid = any()`. The
first also locks them in id order, which keeps the relay and the confirmer from deadlocking.
"""
