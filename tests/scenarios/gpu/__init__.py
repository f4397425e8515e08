"""NVIDIA drivers and the device plugin."""
