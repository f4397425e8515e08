"""Upgrades of Kubernetes and of the agent."""
