"""Measurements on lab machines, beside other programs that do the same job."""
