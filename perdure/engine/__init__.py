"""The scheduler: events in, jobs out. It has no I/O and no clock, and its state is one plain value."""
