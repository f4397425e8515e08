"""`status`, `debug` and metrics."""
