"""A trained model with everything that serving needs, and the versioned directory that stores it."""
