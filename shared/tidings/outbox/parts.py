"""The parts of the outbox, each in the words of its own index. A query over several is a union."""

DUE = "state in ('queued', 'running', 'retryable') and not held"
HELD = "held"
UNCONFIRMED = "state = 'published' and confirmed_at is null"
DEAD = "state = 'dead_letter' and confirmed_at is null"
SETTLED = "confirmed_at is not null"
