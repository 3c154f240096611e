"""The pages for any user: their sources and their notifications."""
