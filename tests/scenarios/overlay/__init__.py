"""The data plane and the paths between nodes."""
