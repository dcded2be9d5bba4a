"""Installs and supervises Temporal, PostgreSQL, Vault and the server on this machine.

Every client command imports this package, so it loads no SDK and no installer until one is needed.
"""

from perdure.local.installation import Installation, Status

__all__ = ["Installation", "Status"]
