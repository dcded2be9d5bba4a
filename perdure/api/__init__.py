"""The HTTP API. Routes hold no SQL, and return views, never table rows."""
