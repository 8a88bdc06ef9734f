"""A place in a model where a value's size matters."""

from torch import nn


class Gauge(nn.Identity):
    """Passes its input on. The training loop now and then reads the largest value, under this name."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
