"""Sparse and dense linear algebra that rating models and retrievers share."""
