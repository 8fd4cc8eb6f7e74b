"""The default model: Bayesian factors over all ratings, and a small neural network (the head) on top."""
