"""Emitting and enqueueing inside a transaction that the application already has."""
