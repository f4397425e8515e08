"""A site that goes on without its WAN."""
