"""The way in over HTTP, for a source that has no outbox."""
