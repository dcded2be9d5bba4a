"""What the MCP and code blocks run on. The modules that import an SDK are loaded on first use, off the event loop."""
