"""Puts a process together from the layers below: the API, a worker, or both."""
