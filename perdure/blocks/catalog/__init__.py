"""The built-in blocks, one module for each subject. The registry finds every block that a module here defines."""
