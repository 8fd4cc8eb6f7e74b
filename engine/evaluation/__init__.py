"""Offline evaluation: splits, metrics, significance tests and the report."""
