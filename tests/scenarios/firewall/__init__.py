"""The host's own services, the owner's firewall, and a NodeClass's fields."""
