"""What the daemon puts back, and what it leaves."""
