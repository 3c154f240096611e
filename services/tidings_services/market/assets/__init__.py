"""Publishing, browsing and installing."""
