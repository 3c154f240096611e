"""Services built on the public API of the `tidings` library. None imports another."""
