"""Wide linear layers on a CPU, through oneDNN. On AMD's chips that takes half the time of torch's matrix product.

The weights, the function and the dtype of each value stay the same. Sums come in another order.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class _AsConvolution(nn.Linear):
    """This is a linear layer, computed as a convolution with a kernel of one."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        image = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        # A dilation changes nothing in a kernel of one. Without it, torch keeps a single thread away from oneDNN.
        output = F.conv2d(image, self.weight[:, :, None, None], self.bias, dilation=2)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


def use_faster_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _AsConvolution
