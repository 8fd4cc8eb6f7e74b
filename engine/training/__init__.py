"""The base class of trainable models, the training loop, the SGD trainer and checkpoints."""
