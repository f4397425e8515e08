"""Systems Manager: hybrid activations, managed instances, and the parameters that name AMIs."""
