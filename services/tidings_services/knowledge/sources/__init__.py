"""Reads a source without writing to it or leaving it. Nothing here touches the database."""
