"""Every private name of torch's that the tool uses, and everything in torch that it replaces for a while."""
