"""The package's functions, in the module where FlashMask defines them."""

from tilesieve.compat.flashmask.cp_balance import *  # noqa: F403
