"""Creating, reading and cancelling tasks."""
