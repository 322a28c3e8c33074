"""A sandbox client for the OpenAI Agents SDK."""

from chio_sandbox.adapters.openai_agents.client import ChioSandboxClient

__all__ = ["ChioSandboxClient"]
