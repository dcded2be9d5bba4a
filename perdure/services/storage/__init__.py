"""What outlasts a step: files, memories and values under keys."""
