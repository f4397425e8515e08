"""The manual's guides, run as they are written."""
