"""A cluster, a small internet and bare machines, all inside namespaces. See docs/lab.md.

This file imports nothing, because every command run in a machine pays for loading it.
"""
