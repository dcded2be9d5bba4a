"""Blocks: what a node does. They reach the world only through `Context`, and know neither Temporal nor SQL."""
