"""The activities: they run blocks for the workflow, and keep the record."""
