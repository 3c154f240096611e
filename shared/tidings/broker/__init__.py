"""NATS: the names that Tidings uses, who may use them, and the connection."""
