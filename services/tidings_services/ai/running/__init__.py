"""The job that runs a task, from the gateway to the pieces of its output."""
