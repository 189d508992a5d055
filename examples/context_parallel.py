"""Trains a small attention model on one long row of packed documents, shared among the ranks.

torchrun --standalone --nproc-per-node 8 examples/context_parallel.py --tokens 131072
torchrun --standalone --nproc-per-node 2 examples/context_parallel.py --tokens 2000 --cpu
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tilesieve as ts
from tilesieve.distributed import BalancedMask

VOCABULARY, HEADS, HEAD_SIZE = 64, 2, 64
WIDTH = HEADS * HEAD_SIZE


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.predict = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor, mask: BalancedMask, group: dist.ProcessGroup) -> Tensor:
        x = self.embed(ids)
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
        logits: Tensor = self.predict(x + ts.attention(q, k, v, mask, group=group).flatten(2))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--cpu", action="store_true", help="use gloo on the CPU, not NCCL on a GPU for each rank"
    )
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    if not arguments.cpu and torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error(f"each rank needs a GPU, and PyTorch finds {torch.cuda.device_count()}; try --cpu")
    tokens = arguments.tokens

    device = torch.device("cpu" if arguments.cpu else f"cuda:{os.environ['LOCAL_RANK']}")
    torch.manual_seed(0)  # all ranks get the same weights and the same row
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    ids = torch.randint(VOCABULARY, (1, tokens))
    labels = (ids + 1) % VOCABULARY

    # After the optimiser, whose imports would keep the group's threads running into the interpreter's exit.
    if arguments.cpu:
        dist.init_process_group("gloo")
    else:
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    group = dist.group.WORLD
    assert group is not None

    lengths = [tokens // 2, tokens // 8, tokens - tokens // 2 - tokens // 8]
    mask = BalancedMask(ts.masks.documents(lengths, device=device), group)
    ids, labels = mask.take(ids).to(device), mask.take(labels).to(device)

    for step in range(arguments.steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=not arguments.cpu):
            logits = model(ids, mask, group)
        loss = nn.functional.cross_entropy(logits[0].float(), labels[0], reduction="sum") / tokens
        loss.backward()  # type: ignore[no-untyped-call]
        # Each rank has its own tokens' share of these.
        for share in loss.detach(), *(weight.grad for weight in model.parameters()):
            dist.all_reduce(share)
        optimizer.step()
        optimizer.zero_grad()
        if group.rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
