"""A strict stand-in for the AWS services that an EKS Hybrid node talks to."""
