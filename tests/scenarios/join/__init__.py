"""`install` and `init`, and what they refuse."""
