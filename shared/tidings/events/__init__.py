"""What an event is: its declaration, envelope and catalog, and how it is judged."""
