"""FlashMask's load balancing for context parallelism, for the tensors of either framework."""

from tilesieve.compat.flashmask.cp_balance._alltoall import balance_alltoall, get_recv_dict, get_send_dict
from tilesieve.compat.flashmask.cp_balance._assignment import assign_tasks_heap, assign_tasks_ipo
from tilesieve.compat.flashmask.cp_balance._indices import (
    balance_flashmask_input,
    get_q_workload,
    indices_rerank_cuda,
    indices_to_chunks_cuda,
)

__all__ = [
    "assign_tasks_heap",
    "assign_tasks_ipo",
    "balance_alltoall",
    "balance_flashmask_input",
    "get_q_workload",
    "get_recv_dict",
    "get_send_dict",
    "indices_rerank_cuda",
    "indices_to_chunks_cuda",
]
