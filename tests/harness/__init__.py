"""What the tests stand on: real servers, and the services started on them."""
