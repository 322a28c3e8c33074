"""Brokers turn a protocol's requests into calls, and carry out those that the kernel admits."""
