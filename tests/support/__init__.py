"""What the scenarios, the soak, the benchmark and the VM tests share."""
