"""Use cases, shared by the API and the activities. Each takes the caller's workspace, and owns its transactions."""
