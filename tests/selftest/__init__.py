"""The lab and the fake AWS behave as the scenarios assume."""
