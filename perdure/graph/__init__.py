"""The graph format: reading a document, checking it, and compiling it to a plan. No I/O."""
