"""The receiving end of a hop: pull a batch, commit it, then answer the sender and the broker."""
