"""The hub as the gateway of a VPC."""
