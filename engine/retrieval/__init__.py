"""Retrievers: which items a user picks next. They know nothing of Ray, files or text ids."""
