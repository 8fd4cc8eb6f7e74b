"""Rating models that are neural networks."""
