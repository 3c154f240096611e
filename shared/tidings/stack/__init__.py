"""The local stack: PostgreSQL, NATS and every service, as private processes on loopback."""
