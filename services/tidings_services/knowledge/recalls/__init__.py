"""A recall in the market blocks the sources that came from the asset, until a recheck."""
