"""What operators see of a network."""
