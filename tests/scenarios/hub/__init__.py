"""Enrolment, address allocation, pools and recovery."""
