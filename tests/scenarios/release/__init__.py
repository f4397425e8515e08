"""Builds, packages, and what later releases must keep working."""
