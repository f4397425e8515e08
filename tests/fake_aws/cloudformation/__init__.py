"""CloudFormation: stacks, whose resources are made with their caller's own permissions."""
