"""Credentials: the secret in Vault, the rest in PostgreSQL. A secret leaves only for an attempt of a step."""
