"""The fault run: `python -m tests.faults`. docs/faults.md has the method."""
