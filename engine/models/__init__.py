"""Rating models. They know nothing of Ray, files or text ids, and import torch only to train."""
