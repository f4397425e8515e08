"""The servers that the lab writes itself. They run as one process: `python -m lab.servers`."""
