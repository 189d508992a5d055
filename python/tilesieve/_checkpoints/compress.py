"""One-shot pruning and quantisation of a model's routed experts."""

from pathlib import Path

import torch
from tqdm import tqdm

from tilesieve._checkpoints.config import quantization_config
from tilesieve._checkpoints.files import INDEX
from tilesieve._checkpoints.format import PROJECTIONS, compress_matrix, dequantize, tensors_of
from tilesieve._checkpoints.source import Layer, SourceModel
from tilesieve._checkpoints.writer import FolderWriter, check_destination, new_folder


def compress_model(
    model_dir: Path, out_dir: Path, *, quantize_activations: bool, device: torch.device, shard_bytes: int
) -> None:
    """Prints the report, and shows progress on the standard error."""
    check_destination(out_dir, model_dir)
    source = SourceModel(model_dir)
    config = source.config | {"quantization_config": quantization_config(quantize_activations)}
    with (
        new_folder(out_dir, config, shard_bytes) as writer,
        tqdm(total=source.nbytes, desc="Compressing", unit="B", unit_scale=True) as progress,
    ):
        left = set(map(str, writer.copy_files(model_dir))) - {INDEX, *source.tensors.files.values()}
        for name in source.other_tensors:
            writer.add({name: source.tensors[name]})
            progress.update(source.tensors[name].nbytes)
            source.tensors.close(but=name)

        progress.write("Relative error of the weights, |compressed - original| / |original|:")
        progress.write(f"{'gate':>7}{'up':>7}{'down':>7}{'all':>7}  layer")
        squares = []
        for layer in source.layers:
            squares.append(_compress_layer(source, layer, writer, progress, quantize_activations, device))
            progress.write(_report_line(squares[-1], layer.module))
        progress.write(_report_line(torch.stack(squares).sum(0), "all layers"))

    if left:
        print("Other files of weights were not copied:", ", ".join(sorted(left)))
    before, after = (tqdm.format_sizeof(nbytes, "B") for nbytes in (source.nbytes, writer.nbytes))
    print(f"Wrote {out_dir}: {before} of tensors became {after}.")
    print("One-shot pruning costs accuracy that a calibrated checkpoint does not: evaluate before use.")


def _compress_layer(
    source: SourceModel,
    layer: Layer,
    writer: FolderWriter,
    progress: tqdm,
    quantize_activations: bool,
    device: torch.device,
) -> torch.Tensor:
    """Returns the squared norms of the errors and of the weights, a column for each projection."""
    squares = torch.zeros(2, len(PROJECTIONS), dtype=torch.float64, device=device)
    for expert, matrices in enumerate(layer.experts):
        tensors: dict[str, torch.Tensor] = {}
        for column, matrix in enumerate(matrices):
            weight = matrix.view(source.tensors).to(device)
            projection = compress_matrix(weight, str(matrix))
            if not quantize_activations:
                projection = projection._replace(input_scale=None)
            tensors |= tensors_of(projection, f"{layer.module}.{expert}.{PROJECTIONS[column]}.")
            for row, values in enumerate((dequantize(projection).sub_(weight), weight)):
                squares[row, column] += torch.linalg.vector_norm(values, dtype=torch.float64) ** 2
            progress.update(weight.nbytes)
            source.tensors.close(but=matrix.tensor)
        writer.add(tensors)
    return squares.cpu()


def _report_line(squares: torch.Tensor, label: str) -> str:
    errors, weights = torch.cat([squares, squares.sum(1, keepdim=True)], 1)
    ratios = (errors / weights).nan_to_num(0).sqrt()  # all-zero weights are kept exactly
    return "".join(f"{ratio:7.1%}" for ratio in ratios.tolist()) + f"  {label}"
