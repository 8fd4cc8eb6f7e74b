"""Simple rating models to compare the others with."""
