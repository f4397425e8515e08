"""NetworkPolicy, as an independent test suite judges it."""
