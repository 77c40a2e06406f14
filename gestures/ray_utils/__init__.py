"""Ray cluster connection and resource reservation."""
