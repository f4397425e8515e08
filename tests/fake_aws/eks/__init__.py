"""EKS: clusters, their updates, access entries and add-ons."""
