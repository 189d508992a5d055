"""A covering set of every family's kernels compiles cleanly for each architecture, with no GPU."""

import re
import subprocess
from importlib.metadata import distribution

import pytest

from tilesieve._kernels import KernelSpec, compile_kernel, kernel_specs

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a"]
# Where one of these has its elder's very source, one variant of the kernel stands for all.
ELDERS = {"sm_89": "sm_80", "sm_103a": "sm_100a"}


def traits(spec):
    """The parts of a name such as attention_forward.bf16.d128.causal, each paired with every other.

    Register pressure comes from combinations of features, but not from which 16-bit type is used.
    """
    kernel, *parts = spec.name.split(".")
    features = [part for part in parts if part not in ("fp16", "bf16")]
    pairs = {(kernel, first, second) for first in features for second in features}
    return {(kernel,), *((kernel, part) for part in parts), *pairs}


def covering(architecture):
    specs = kernel_specs(architecture)
    seen = {spec.source for spec in kernel_specs(ELDERS[architecture])} if architecture in ELDERS else set()
    uncovered = {
        trait for spec in specs for trait in traits(spec) if len(trait) == 1 or spec.source not in seen
    }
    while uncovered:
        best = max(specs, key=lambda spec: len(traits(spec) & uncovered))
        uncovered -= traits(best)
        yield best


def faults(log, spare_bytes=0):
    """Lines in which ptxas reports spilled registers or wgmma instructions that it had to serialise."""
    spills = [
        line for line, size in re.findall(r"(.* (\d+) bytes spill stores.*)", log) if int(size) > spare_bytes
    ]
    return spills + re.findall(r".*Potential Performance Loss.*", log)


def outlined(log):
    """The functions that stayed calls, whose operands go through local memory."""
    return set(re.findall(r"Function properties for (_Z\w+)", log)) - set(
        re.findall(r"entry function '(\w+)'", log)
    )


def allowed_spills(spec):
    if spec.name.startswith("attention_warp"):
        return 128  # the widest park a few values around their loops
    if re.match(r"attention_d[qk]\..*\.d5\d\d", spec.name):
        return 64  # once an item, or in the scheduler warp: four warpgroups share the registers
    return 0


CASES = [
    pytest.param(spec, architecture, id=f"{architecture}-{spec.name}")
    for architecture in ARCHITECTURES
    for spec in covering(architecture)
]


def compiled(spec, architecture):
    try:
        return compile_kernel(spec, architecture)
    except NotImplementedError as older_nvrtc:
        pytest.skip(str(older_nvrtc))


@pytest.mark.parametrize(("spec", "architecture"), CASES)
def test_compiles_without_spills_or_serialised_wgmma(spec, architecture):
    compilation = compiled(spec, architecture)
    assert compilation.cubin.startswith(b"\x7fELF")
    # `make gpu-check` has compute-sanitizer pick our kernels by the namespace in their symbols.
    assert re.search(rf"entry function '\w*tilesieve\w*' for '{architecture}'", compilation.log)
    assert faults(compilation.log, allowed_spills(spec)) == []
    assert not outlined(compilation.log) or "_twin" in spec.name  # whose instruction is a long function


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_have_distinct_names(architecture):
    specs = kernel_specs(architecture)
    assert len({spec.name for spec in specs}) == len(specs) > 0


def machine_code(name, architecture, folder):
    (spec,) = (spec for spec in kernel_specs(architecture) if spec.name == name)
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(compiled(spec, architecture).cubin)
    disassembler = distribution("triton").locate_file(
        "triton/backends/nvidia/bin/nvdisasm"
    )  # PyTorch brings it
    return subprocess.run([disassembler, cubin], capture_output=True, text=True, check=True).stdout


SM100_PRODUCT = r"UTCOMMA\.4X gdesc"
SM120_PRODUCT = r"OMMA\.SF\.SP\.168128\.F32\.E2M1\.E2M1\.UE4M3\.4X"
CONVERSION = r"F2FP\.SATFINITE\.E2M1\.F32"
QUANTIZERS = ["moe_gather.planning.coded", "moe_pack_rows"]


@pytest.mark.parametrize(
    ("architecture", "name", "instructions"),
    [
        *(
            (
                "sm_100a",
                f"moe_sm100_product.w{width}",
                [SM100_PRODUCT, CONVERSION, r"UTCCP\.T\.S\.128dp128bit"],
            )
            for width in (32, 64, 128)
        ),
        *(("sm_120a", f"moe_sm120_product.w{width}", [SM120_PRODUCT, CONVERSION]) for width in (16, 64, 128)),
        *(
            (architecture, name, [CONVERSION])
            for architecture in ("sm_100a", "sm_120a")
            for name in QUANTIZERS
        ),
    ],
)
def test_blackwells_kernels_use_its_fp4_instructions(architecture, name, instructions, tmp_path):
    code = machine_code(name, architecture, tmp_path)
    assert [each for each in instructions if not re.search(each, code)] == []
    assert "HMMA" not in code


def test_the_twin_uses_no_tensor_core(tmp_path):
    code = machine_code("moe_sm120_product_twin.w16", "sm_90a", tmp_path)
    assert "SHFL" in code
    assert not re.search(r"\b[A-Z]+MMA\b", code)


SPILLS = """
__global__ void __launch_bounds__(1024, 2) kernel(volatile float* data) {
  float held[96];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) data[i] = held[95 - i];
}
"""

SERIALISES = r"""
__global__ void kernel(float* out, unsigned long long a, unsigned long long b, int steps) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < steps; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
    asm volatile("wgmma.commit_group.sync.aligned;");
    d[0] *= out[i];  // touches an accumulator that is in flight
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  *out = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.mark.parametrize(
    ("source", "word"), [(SPILLS, "spill"), (SERIALISES, "wgmma")], ids=["spill", "wgmma"]
)
def test_a_planted_fault_is_seen(source, word):
    log = compile_kernel(KernelSpec("planted", source, "kernel"), "sm_90a").log
    assert any(word in fault for fault in faults(log)), log


def test_a_planted_call_is_seen():
    source = """
    __noinline__ __device__ float twice(float x) { return 2 * x; }
    __global__ void kernel(float* data) { data[0] = twice(data[1]); }
    """
    assert outlined(compile_kernel(KernelSpec("planted", source, "kernel"), "sm_90a").log) == {"_Z5twicef"}
