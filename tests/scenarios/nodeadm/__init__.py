"""Adoption of nodes that nodeadm has joined, and parity with it."""
