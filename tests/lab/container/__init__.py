"""The two small programs that put a process inside a machine: boot.py and enter.c."""
