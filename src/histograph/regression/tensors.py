"""The base of the models that are fitted in closed form."""

from torch import Tensor, nn


class StoredTensors(nn.Module):
    """A module made of the tensors that it is given, each under its name."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous().clone())
