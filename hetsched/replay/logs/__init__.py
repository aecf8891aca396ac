"""Job logs: reading them, inferring their machine, and replaying them."""
