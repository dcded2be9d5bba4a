"""Which versions are installed. After changing `VERSIONS`, rewrite the list: `python -m perdure.local.download`."""

from pathlib import Path

VERSIONS = ("temporalio-cli ==1.7.0", "postgresql ==18.6", "pgvector ==0.8.1", "vault ==2.0.1")
PINS = Path(__file__).with_name("linux-64.txt")
