"""Workspaces, their members, and how those get in."""
