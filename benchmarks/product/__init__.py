"""The speed of every command and call, and throughput against other libraries."""
