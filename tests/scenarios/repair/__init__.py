"""What the service puts back, and what it leaves."""
