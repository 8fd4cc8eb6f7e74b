"""The ways multicrit is run: the command line and the HTTP service."""
