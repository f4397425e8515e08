"""Secrets, the threat model and limits on input."""
