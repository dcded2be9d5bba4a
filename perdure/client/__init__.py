"""The client that the command line uses. It is not yet a public interface."""
