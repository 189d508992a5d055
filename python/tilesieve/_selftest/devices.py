"""PyTorch and the devices that it sees, in words."""

import torch


def describe_pytorch() -> dict[str, str]:
    return {
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}",
        "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    }


def describe_gpu(ordinal: int) -> str:
    gpu = torch.cuda.get_device_properties(ordinal)
    sizes = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"cuda:{ordinal}, {gpu.name}, sm_{gpu.major}{gpu.minor}, {sizes}"
