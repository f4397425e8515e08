"""NetworkPolicy on the built-in pod network."""
