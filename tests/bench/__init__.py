"""Measurements on lab machines, beside other tools that do the same job."""
