"""An owner's events as a list, with what has been read."""
