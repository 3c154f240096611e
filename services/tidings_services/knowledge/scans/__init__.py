"""Scans: read a source, record what differs from the known items, and apply that."""
