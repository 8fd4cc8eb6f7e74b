"""The default model against other libraries."""
