"""What only the store can tell an operator: stored events, refusals, and their onward way."""
