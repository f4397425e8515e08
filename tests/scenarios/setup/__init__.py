"""`setup --cluster`, on a cluster that nobody has prepared."""
