"""Other software on a node or in its cluster: runtimes, control planes, CNIs and proxies."""
