"""Source connections and their items."""
