"""The operations API that every service has, and the client that the CLI and console use."""
