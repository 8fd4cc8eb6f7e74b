"""Errors, storage, arrays, threads, JIT compilation and collectives. It imports no other engine package."""
