"""Commands that act on other machines."""
