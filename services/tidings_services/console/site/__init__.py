"""What every page needs: a session, protection, rendering and errors."""
