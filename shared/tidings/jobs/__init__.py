"""Durable jobs in a service's own database: claimed under a lease, and fenced by attempt."""
