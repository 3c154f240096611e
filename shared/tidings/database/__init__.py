"""PostgreSQL: connections, wake-up signals between replicas, and the schema."""
