"""The way in: catalogs, verdicts, dedupe and the owner's sequence."""
