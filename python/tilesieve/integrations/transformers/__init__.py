"""Importing this module registers `attn_implementation="tilesieve"` with Hugging Face transformers, and
lets `from_pretrained` load checkpoints with sparse NVFP4 experts. `swap_rms_norms` moves a model's norms
onto our kernel.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from tilesieve.integrations.transformers._attention import attention_forward
from tilesieve.integrations.transformers._experts import SparseExpertsConfig
from tilesieve.integrations.transformers._norms import swap_rms_norms
from tilesieve.integrations.transformers._step_mask import create_step_mask

__all__ = ["SparseExpertsConfig", "swap_rms_norms"]

AttentionInterface.register("tilesieve", attention_forward)
AttentionMaskInterface.register("tilesieve", create_step_mask)
