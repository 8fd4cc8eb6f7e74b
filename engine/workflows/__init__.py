"""The end-to-end operations: train, update, evaluate and batch recommendation, in process or on Ray."""
