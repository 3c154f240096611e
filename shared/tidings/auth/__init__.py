"""Who is calling: bearer tokens, and the short-lived tickets that stand in for them."""
