"""PyTorch Geometric, on a PyTorch without TorchScript. Import it from here, never directly."""

from unittest import mock

import torch

# As it is imported it hands two classes to `torch.jit.script`, which is gone. They work as they are.
with mock.patch.object(torch.jit, "script", lambda unchanged: unchanged, create=True):
    import torch_geometric as geometric

__all__ = ["geometric"]
