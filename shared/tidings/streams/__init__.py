"""Resumable server-sent event streams over a sequence that a service keeps in its database."""
