"""Benchmarks: `python -m tests.bench`. docs/performance.md has the method. They need Linux."""
