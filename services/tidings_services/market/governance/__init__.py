"""Delisting, recalling and relisting: previewed first, and audited."""
