"""A scripted model server, for testing graphs and blocks without a provider."""

from perdure.testing.script import Answer, Failure, Received
from perdure.testing.server import ModelServer

__all__ = ["Answer", "Failure", "ModelServer", "Received"]
