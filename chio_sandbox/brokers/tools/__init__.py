"""The tool broker: MCP servers that run outside the worker."""
