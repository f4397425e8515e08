"""The product's tests in the lab, in a folder for each feature."""
