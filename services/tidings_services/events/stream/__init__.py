"""An owner's unified stream."""
