"""Agents: their transcripts, what a model is shown of them, their tools, and what the autopilot can do."""
