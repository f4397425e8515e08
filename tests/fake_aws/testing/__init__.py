"""What the fake's own tests use to run it on loopback and to call it."""
