"""AWS's wire protocols, driven by botocore's models of the services."""
