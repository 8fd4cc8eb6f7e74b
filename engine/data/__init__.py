"""From files to encoded interactions, in four steps: read, clean, validate, encode."""
