"""Shared layers, and a module for each system. They know nothing of the training loop."""

import logging

# ESPnet and transformers import torchao where it is installed, and torch then warns of torchao's own code.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
