"""NodeGroups, and the commands that see and change a fleet."""
