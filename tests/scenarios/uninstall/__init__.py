"""`uninstall` and `remove --node`."""
