"""EC2: a VPC, with its routes, security groups, interfaces, addresses and instances."""
