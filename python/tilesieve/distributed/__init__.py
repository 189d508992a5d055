"""Work over several devices. Importing this loads PyTorch's DTensor."""

from tilesieve.distributed._sequence_parallel import SequenceParallel

__all__ = ["SequenceParallel"]
