"""Checkpoints written and read byte by byte, with neither our writer nor the safetensors library."""

import json
import math
import random
import struct

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
NIBBLES = [0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def e2m1(code):
    return -E2M1[code & 7] if code & 8 else E2M1[code]


def e4m3(byte):
    exponent, mantissa = divmod(byte, 8)
    return mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)


def entry(dtype, rows):
    return dtype, [len(rows), len(rows[0])], b"".join(map(bytes, rows))


def number(value, shape):
    return "F32", shape, struct.pack("<f", value)


def random_matrix(rows, columns, seed, storage="sparse"):
    """The entries of one matrix by suffix, and the weights that they stand for."""
    generator = random.Random(seed)
    global_scale = float(generator.randrange(1000, 9000))
    values, masks, dense, scales, weights = [], [], [], [], []
    for _ in range(rows):
        nibbles = generator.choices(NIBBLES, k=columns // 8)
        kept = [nibble >> bit & 1 for nibble in nibbles for bit in range(4)]
        pairs = [generator.randrange(256) if keep else 0 for keep in kept]
        dense.append(pairs)
        values.append([pair for pair, keep in zip(pairs, kept, strict=True) if keep])
        masks.append([low | high << 4 for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)])
        scales.append([generator.randrange(1, 0x7F) for _ in range(columns // 32)])
        codes = [code for pair in pairs for code in (pair & 15, pair >> 4)]
        weights.append(
            [e2m1(code) * e4m3(scales[-1][k // 32]) / global_scale for k, code in enumerate(codes)]
        )
    sparse = {"weight_sparse_packed": entry("U8", values), "weight_sparse_mask": entry("U8", masks)}
    entries = sparse if storage == "sparse" else {"weight_packed": entry("U8", dense)}
    entries["weight_scale"] = entry("F8_E4M3", scales)
    entries["weight_global_scale"] = number(global_scale, [1])
    entries["input_global_scale"] = number(1, [])
    return entries, torch.tensor(weights, dtype=torch.float32)


def random_layer(module, experts, hidden, inner, storage="sparse"):
    """The entries by name, and each expert's three matrices."""
    entries, weights = {}, []
    for expert in range(experts):
        weights.append([])
        for projection in PROJECTIONS:
            prefix = f"{module}.{expert}.{projection}."
            shape = (hidden, inner) if projection == "down_proj" else (inner, hidden)
            matrix, weight = random_matrix(*shape, prefix, storage)
            entries |= {prefix + suffix: value for suffix, value in matrix.items()}
            weights[-1].append(weight)
    return entries, weights


def config_for(storage="sparse"):
    numbers = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 32,
        "symmetric": True,
    }
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"dynamic": False},
        "input_activations": numbers | {"dynamic": "local"},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }
    if storage == "sparse":
        quantization["paired48_sparse"] = {"layout": "pair-bitmask", "version": 1}
    return {"quantization_config": quantization}


def write_safetensors(path, entries):
    header, data = {}, b""
    for name, (dtype, shape, content) in sorted(entries.items(), key=lambda item: item[1][0] != "F32"):
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_checkpoint(folder, entries, config, shard_of=None):
    """`shard_of` gives the file for a tensor's name; without it there is one file and no index."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: shard_of(name) if shard_of else "model.safetensors" for name in entries}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: entries[name] for name in entries if files[name] == file})
    if shard_of:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def read_entries(folder):
    entries = {}
    for path in folder.glob("*.safetensors"):
        content = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        for name, tensor in json.loads(content[8:start]).items():
            if name != "__metadata__":
                first, last = tensor["data_offsets"]
                entries[name] = tensor["dtype"], tensor["shape"], content[start + first : start + last]
    return entries


def decode(entries, prefix):
    """The float32 matrix that sparse storage holds under this prefix."""
    _, (rows, _), values = entries[prefix + "weight_sparse_packed"]
    survivors = iter(values)
    kept = [byte >> bit & 1 for byte in entries[prefix + "weight_sparse_mask"][2] for bit in range(8)]
    pairs = [next(survivors) if keep else 0 for keep in kept]
    codes = torch.tensor([e2m1(code) for pair in pairs for code in (pair & 15, pair >> 4)]).float()
    scales = torch.tensor([e4m3(byte) for byte in entries[prefix + "weight_scale"][2]])
    (global_scale,) = struct.unpack("<f", entries[prefix + "weight_global_scale"][2])
    assert math.isfinite(global_scale)
    return (codes.view(-1, 32) * scales[:, None] / global_scale).view(rows, -1)
