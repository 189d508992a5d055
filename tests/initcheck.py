"""What initcheck needs of the tests. It does not see the stores of Hopper's copy engine."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def prefilled(*, scratch=False):
    """Fills what the operators allocate with NaN, so that only the comparison tells whether they wrote it.

    Scratch memory is left to initcheck, unless the copy engine writes to that too.
    """
    new_empty = torch.Tensor.new_empty

    def filled(like, *shape, **options):
        tensor = new_empty(like, *shape, **options)
        if scratch or (tensor.dtype, tensor.ndim) != (torch.uint8, 1):
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    with (
        mock.patch.object(torch.Tensor, "new_empty", filled),
        mock.patch("tilesieve.torch._unfilled._would_be_filled", return_value=False),
    ):
        yield
