"""SSM, Roles Anywhere and bootstrap tokens."""
