"""The one Conformer block. Everything is (batch, frames, width)."""

import torch.nn.functional as F
from torch import Tensor, nn

from nanbench.bench.models.dropout import Dropout


def feed_forward(width: int, inner: int, activation: nn.Module, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, inner), activation, Dropout(dropout), nn.Linear(inner, width))


class TimeConvolution(nn.Conv2d):
    """This is a convolution over frames. On a CPU it is faster as a channels-last image of height 1."""

    def __init__(self, width: int, kernel: int, groups: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__(width, width, (1, kernel), (1, stride), (0, kernel // 2), groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        frames = -(-x.shape[1] // self.stride[1])  # an even kernel makes one too many
        if not x.is_cpu:  # upstream's layout, by which a GPU picks upstream's kernel
            weight = self.weight[:, :, 0]
            return F.conv1d(x.mT, weight, self.bias, self.stride[1], self.padding[1], 1, self.groups).mT[:, :frames]
        return super().forward(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0, :frames]


class FrameBatchNorm(nn.BatchNorm1d):
    """Padding counts as speech, as it does in every system here."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class ConvolutionBranch(nn.Module):
    """This is the Conformer's gated depthwise convolution, with its batch norm."""

    def __init__(self, width: int, out_width: int, kernel: int, stride: int, bias: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * out_width, bias=bias)
        self.depthwise = TimeConvolution(out_width, kernel, out_width, stride, bias)
        self.norm = FrameBatchNorm(out_width)
        self.project = nn.Linear(out_width, out_width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(F.silu(self.norm(self.depthwise(F.glu(self.expand(x))))))


class ConformerBlock(nn.Module):
    """With another `out_width` or a `stride` it is the Efficient Conformer's downsampling block."""

    def __init__(
        self,
        attention: nn.Module,
        width: int,
        out_width: int,
        *,
        expansion: float,
        kernel: int,
        dropout: float,
        stride: int = 1,
        convolution_bias: bool = True,
        epsilon: float = 1e-5,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.norms = nn.ModuleList(nn.LayerNorm(size, epsilon) for size in (width, width, width, out_width, out_width))
        self.first_feed_forward = feed_forward(width, round(expansion * width), nn.SiLU(), dropout)
        self.attention = attention
        self.convolution = ConvolutionBranch(width, out_width, kernel, stride, convolution_bias)
        self.shortcut = nn.Identity() if width == out_width else nn.Linear(width, out_width)
        self.second_feed_forward = feed_forward(out_width, round(expansion * out_width), nn.SiLU(), dropout)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, attention_mask: Tensor | None) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(self.norms[0](x))), alpha=0.5)
        x = x + self.dropout(self.attention(self.norms[1](x), attention_mask))
        x = self.shortcut(x if self.stride == 1 else x[:, :: self.stride]) + self.dropout(
            self.convolution(self.norms[2](x))
        )
        x = x.add(self.dropout(self.second_feed_forward(self.norms[3](x))), alpha=0.5)
        return self.norms[4](x)
