"""Proxies, other endpoints, bundles and mirrors."""
