"""Training on Ray Train, with batches from Ray Data."""
