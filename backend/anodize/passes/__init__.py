"""Rewrites of an exported graph, one to a file."""
