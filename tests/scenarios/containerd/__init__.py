"""The choice of containerd, and its settings."""
