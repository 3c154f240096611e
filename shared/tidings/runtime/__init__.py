"""What runs a service: its definition, settings, logs, loops and process."""
