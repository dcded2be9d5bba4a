"""The one Temporal workflow, which runs any graph. It calls activities by name and imports no block."""
