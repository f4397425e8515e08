"""Commands that change nothing, run on this host with no lab."""
