"""A task's own stream."""
