"""Kills, power cuts, full disks and clones."""
