"""The two small programs that put a process inside a machine. They import little, to start fast."""
