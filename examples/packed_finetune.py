"""Fine-tunes a language model on text files, packed into rows without padding.

Each file is one document. Position ids restart at each document, which is all that Tilesieve needs to keep
the documents of a row from seeing one another.

    python examples/packed_finetune.py notes/*.txt --check --output tuned
    python examples/packed_finetune.py README.md docs/*.md --check --random-llama    # needs no download
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

import tilesieve.integrations.transformers  # noqa: F401  (registers attn_implementation="tilesieve")

Document = list[int]
Row = list[Document]

END_OF_BYTES = 256  # closes a document for the random Llama, whose other tokens are bytes


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text


def read_texts(paths: list[Path]) -> list[str]:
    texts = []
    for path in paths:
        if (text := read_text(path)).strip():
            texts.append(text)
        else:
            print(f"skipping {path}: it is empty", file=sys.stderr)
    if not texts:
        sys.exit("there is no text to train on")
    return texts


def pack(documents: Iterable[Document], tokens: int) -> list[Row]:
    """Fills each row in turn. What does not fit goes on in the next row, as a document of its own."""
    rows: list[Row] = []
    room = 0
    for document in documents:
        start = 0
        while len(document) - start > 1:  # a token alone has nothing to predict
            if room < 2:
                rows.append([])
                room = tokens
            piece = document[start : start + room]
            rows[-1].append(piece)
            start += len(piece)
            room -= len(piece)
    return rows


def token_losses(model: Any, row: Row, bfloat16: bool) -> torch.Tensor:
    """One forward pass over a row: the loss of each token that has a next one in its document."""
    ids = torch.tensor([token for document in row for token in document], device=model.device)
    positions = torch.cat([torch.arange(len(document)) for document in row]).to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bfloat16):
        logits = model(input_ids=ids[None], position_ids=positions[None], use_cache=False).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1].float(), ids[1:], reduction="none")
    return losses[positions[1:] > 0]


def losses_and_gradient(model: Any, rows: list[Row], bfloat16: bool) -> tuple[torch.Tensor, torch.Tensor]:
    losses = []
    for row in rows:
        row_losses = token_losses(model, row, bfloat16)
        torch.autograd.backward(row_losses.sum())
        losses.append(row_losses.detach())
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return torch.cat(losses), gradient


def check(model: Any, row: Row, bfloat16: bool) -> None:
    """Compares the packed row with eager attention in float32 on each of its documents alone.

    In bfloat16 the limit follows from how far eager attention itself strays in that type.
    """
    model.eval()
    packed = losses_and_gradient(model, [row], bfloat16)
    model.set_attn_implementation("eager")
    alone = [[document] for document in row]
    exact = losses_and_gradient(model, alone, bfloat16=False)
    rounded = losses_and_gradient(model, alone, bfloat16=True) if bfloat16 else exact
    model.set_attn_implementation("tilesieve")

    print(f"a row of {len(row)} documents: loss {packed[0].mean():.6f} packed, {exact[0].mean():.6f} alone")
    for name, ours, eager, truth in zip(("token losses", "gradients"), packed, rounded, exact, strict=True):
        error = (ours - truth).norm() / truth.norm()
        limit = 2 * (eager - truth).norm() / truth.norm() + 1e-3
        print(f"  {name}: relative error {error:.1e}, limit {limit:.1e}")
        if not error <= limit:
            sys.exit(f"the packed row's {name} differ from those of its documents alone")
    print("packed and alone match")


def train(model: Any, rows: list[Row], steps: int, learning_rate: float, bfloat16: bool) -> None:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    for step, row in enumerate(itertools.islice(itertools.cycle(rows), steps), start=1):
        loss = token_losses(model, row, bfloat16).mean()
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f} on {sum(map(len, row))} tokens of {len(row)} documents")


def random_llama(tokens: int) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=END_OF_BYTES + 1,
        bos_token_id=None,
        eos_token_id=END_OF_BYTES,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=tokens,
    )
    return transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        config, attn_implementation="tilesieve"
    )


def pretrained(name: str) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        for dropout in ("attention_dropout", "attn_pdrop"):  # Tilesieve has no attention dropout
            if hasattr(config, dropout):
                setattr(config, dropout, 0.0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, attn_implementation="tilesieve"
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        sys.exit(
            f"cannot load {name}: {error}\nName another with --model, or work offline with --random-llama."
        )


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, help="UTF-8 text files, one document each")
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder (default: %(default)s)"
    )
    source("--random-llama", action="store_true", help="train a small, randomly initialised Llama on bytes")
    add("--tokens", type=at_least(2), default=1024, help="tokens in a row (default: %(default)s)")
    add("--steps", type=at_least(0), default=10, help="training steps, one row each (default: %(default)s)")
    add("--learning-rate", type=float, default=1e-4, help="of AdamW (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--check", action="store_true", help="first compare loss and gradients with each document run alone")
    add("--output", type=Path, help="folder to save the trained model in")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output must be a folder, but {arguments.output} is a file")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    texts = read_texts(arguments.files)

    torch.manual_seed(0)
    if arguments.random_llama:
        model, tokenizer = random_llama(arguments.tokens), None
        documents = [[*text.encode(), END_OF_BYTES] for text in texts]
    else:
        model, tokenizer = pretrained(arguments.model)
        documents = [[*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id] for text in texts]
    if arguments.tokens > (longest := model.config.max_position_embeddings):
        sys.exit(f"--tokens must be at most {longest} for this model, got {arguments.tokens}")
    model.to(arguments.device)
    bfloat16 = arguments.device == "cuda"

    rows = pack(documents, arguments.tokens)
    print(
        f"{len(documents)} documents, {sum(map(len, documents))} tokens, {len(rows)} rows; "
        f"{'bfloat16' if bfloat16 else 'float32'} on {arguments.device}"
    )
    if arguments.check:
        check(model, max(rows, key=len), bfloat16)
    train(model, rows, arguments.steps, arguments.learning_rate, bfloat16)
    if arguments.output:
        model.save_pretrained(arguments.output)
        if tokenizer is not None:
            tokenizer.save_pretrained(arguments.output)
        print(f"saved to {arguments.output}")


if __name__ == "__main__":
    main()
