"""What is kept: tables in PostgreSQL, and secrets in Vault. Functions here never commit; their caller does."""
