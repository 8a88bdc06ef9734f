"""The dtypes that the tool calls half."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
