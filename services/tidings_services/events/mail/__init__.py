"""Mail to the address that an owner has confirmed."""
