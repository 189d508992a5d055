"""Work over several devices. Importing this loads PyTorch's DTensor."""

from tilesieve.distributed._sequence_parallel import SequenceParallel
from tilesieve.torch._balanced import BalancedMask

__all__ = ["BalancedMask", "SequenceParallel"]
