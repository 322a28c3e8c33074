"""The network broker: an HTTP proxy, and forwards of single host ports."""
