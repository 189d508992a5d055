"""Random norm problems, run through the library's exports on tensors that lie among NaNs."""

import bisect
import itertools
import math

import torch

from norm import reference
from tilesieve._native import library

OPERATORS = "rms", "add", "poly", "gated", "grouped"

# Of the tensors, and of the parameters.
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float32),
    (torch.float32, torch.float32),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
]

# The widest row of each shape of team on an H100: lanes of a warp up to 1280, then warps of a block, then
# blocks of a cluster. Wider rows are streamed.
TEAM_WIDTHS = 32, 64, 128, 256, 512, 768, 1024, 1280, 16384, 131072, 262144
# A width of each kind, that does not fill its team.
LANES, WARPS, CLUSTER, STREAMED = 200, 2600, 20000, 524296

INPUTS = "x", "residual", "mul", "weight", "bias", "scores", "offsets", "ids", "expert_map", "d_out", "d_sum"
ROW_INPUTS = "x", "residual", "mul", "d_out", "d_sum"
ROW_RESULTS = "out", "sum", "d_x", "d_mul"


def usual_dtypes(operator, width):
    """Every operator and every team meets every dtype, yet tests share the kernels that they compile."""
    return DTYPES[(OPERATORS.index(operator) + bisect.bisect_left(TEAM_WIDTHS, width)) % len(DTYPES)]


def spaced(start=0, gap=0):
    """A layout, which gives a shape's first element and strides. This one leaves a gap after each row."""

    def layout(shape):
        return start, torch.empty(*shape[:-1], shape[-1] + gap, device="meta").stride()

    return layout


def strided(*strides):
    return lambda _: (0, strides)


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def assert_same_bits(results, expected):
    for name, result in results.items():
        assert torch.equal(bits(result), bits(expected[name])), f"{name} differs"


class Data:
    """One call's arguments, which a test may change. Without `d_out`, only the forward pass runs."""

    def __init__(self, device, operator, *shape, dtypes=None, guard=64, seed=0):
        self.device, self.shape, self.guard = device, shape, guard
        self.rows, self.width = math.prod(shape[:-1]), shape[-1]
        self.dtype, self.parameter_dtype = dtypes or usual_dtypes(operator, self.width)
        self.is_poly = operator not in ("rms", "add")
        self.generator = torch.Generator().manual_seed(seed)
        self.layouts = {}
        self.eps, self.clamp, self.first_expert = 1e-5, None, 0
        self.learns = self.write_zeros = True
        self.experts = None  # each row's, for the reference
        for name in INPUTS:
            setattr(self, name, None)

        # Rows differ in size, so that none is right with another's statistics.
        self.put("x", self.randn(*shape) * (self.randn(*shape[:-1], 1) / 2).exp())
        for name in "d_out", *{"rms": [], "add": ["residual", "d_sum"], "poly": []}.get(operator, ["mul"]):
            self.put(name, self.randn(*shape))
        self.put("weight", self.randn(3 if self.is_poly else self.width))
        if self.is_poly:
            self.put("bias", self.randn(1))
        if operator == "grouped":
            first = self.rows // 3
            self.with_groups([first, 0, self.rows - first - self.rows // 8], first_expert=1).with_scores()
            self.clamp = 2.0

    def randn(self, *shape):
        wide = self.dtype == torch.float64
        return torch.randn(shape, generator=self.generator, dtype=self.dtype if wide else None)

    def put(self, name, values):
        """Sets a floating-point input, in its layout."""
        setattr(self, name, self._allocate(name, values.shape)[0].copy_(values))

    def lay_out(self, layout, *names):
        for name in names:
            self.layouts[name] = layout
            if name in self.inputs():
                self.put(name, getattr(self, name))
        return self

    def with_groups(self, counts, *, first_expert=0, dtype=torch.int32):
        """One more expert follows the last group's."""
        self.first_expert = first_expert
        self.offsets = torch.tensor(list(itertools.accumulate(counts)), dtype=dtype, device=self.device)
        experts = [first_expert + group for group, count in enumerate(counts) for _ in range(count)]
        return self._with_experts(experts + [-1] * (self.rows - len(experts)), first_expert + len(counts) + 1)

    def with_ids(self, ids, count, *, expert_map=None, dtype=torch.int32):
        self.offsets, self.first_expert, self.d_out = None, 0, None
        self.ids = torch.tensor(ids, dtype=dtype, device=self.device)
        if expert_map is not None:
            self.expert_map = torch.tensor(expert_map, dtype=dtype, device=self.device)
            ids = [expert_map[each] if 0 <= each < len(expert_map) else -1 for each in ids]
        return self._with_experts([each if 0 <= each < count else -1 for each in ids], count)

    def with_scores(self):
        self.put("scores", self.randn(self.rows))
        return self

    def inputs(self):
        return {name: getattr(self, name) for name in INPUTS if getattr(self, name) is not None}

    def launch(self):
        """Waits for nothing."""
        self._written = {}
        (self._launch_poly if self.is_poly else self._launch_rms)()
        return {name: view for name, (view, _) in self._written.items() if name != "workspace"}

    def run(self):
        """Also checks that nothing but the results was written."""
        before = {name: tensor.clone() for name, tensor in self.inputs().items()}
        results = self.launch()
        assert_same_bits(self.inputs(), before)
        for name, (view, buffer) in self._written.items():
            around = buffer.clone()
            around.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(math.nan)
            assert around.isnan().all(), f"memory beside {name} was written"
        return results

    def expected(self, device=None, **changes):
        given = {name: tensor.to(device or self.device) for name, tensor in self.inputs().items()}
        if not self.is_poly:
            options = {name: given.get(name) for name in ("residual", "d_out", "d_sum")}
            return reference.rms_norm(given["x"], given.get("weight"), self.eps, **options)
        options = {name: given.get(name) for name in ("mul", "scores", "d_out")} | {"clamp": self.clamp}
        if self.experts is not None:
            options["experts"] = self.experts.to(given["x"].device)
        return reference.poly_norm(given["x"], given["weight"], given["bias"], self.eps, **options | changes)

    def compare(self, results, device=None):
        """The reference runs on `device`, or else beside the tensors."""
        moved = {name: tensor.to(device or self.device) for name, tensor in results.items()}
        reference.check(moved, *self.expected(device))

    def avoid_the_clamps_edge(self, device=None):
        """Where a result is within noise of the clamp, its gradient may rightly pass or not."""
        if self.clamp is not None and self.d_out is not None:
            exact, magnitudes = self.expected(device, d_out=None, clamp_result=False)
            close = (exact["out"].abs() - self.clamp).abs() < 1e-4 * magnitudes["out"]
            self.d_out.masked_fill_(close.to(self.device), 0)

    def check(self):
        self.avoid_the_clamps_edge()
        results = self.run()
        self.compare(results)
        return results

    def _with_experts(self, experts, count):
        self.experts = torch.tensor(experts, dtype=torch.int64, device=self.device)
        self.put("weight", self.randn(count, 3))
        self.put("bias", self.randn(count, 1))
        return self

    def _dtype_of(self, name):
        if name.endswith(("weight", "bias")):
            return self.parameter_dtype
        if name.endswith(("scores", "workspace")):
            return torch.promote_types(self.dtype, torch.float32)
        return self.dtype

    def _allocate(self, name, shape):
        """A view full of NaN, and the larger buffer that it lies in."""
        start, strides = self.layouts.get(name, spaced())(shape)
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0
        size = start + span + 2 * self.guard
        buffer = torch.full((size,), math.nan, dtype=self._dtype_of(name), device=self.device)
        return buffer.as_strided(shape, strides, self.guard + start), buffer

    def _result(self, name, shape):
        self._written[name] = self._allocate(name, shape)
        return self._written[name][0]

    def _gradient(self, of, *, wanted=True):
        tensor = getattr(self, of)
        return self._result(f"d_{of}", tensor.shape) if wanted and tensor is not None else None

    def _workspace(self, bytes_for):
        if not self.learns or self.weight is None:
            return None
        return self._result("workspace", (-(-bytes_for(self.x) // self._dtype_of("workspace").itemsize),))

    def _launch_rms(self):
        native, out = library(), self._result("out", self.shape)
        if self.residual is None:
            hidden = self.x
            native.rms_norm_forward(self.x, self.weight, self.eps, out)
        else:
            hidden = self._result("sum", self.shape)
            native.add_rms_norm_forward(self.x, self.residual, self.weight, self.eps, out, hidden)
        if self.d_out is not None:
            gradients = self._gradient("x"), self._gradient("weight", wanted=self.learns)
            workspace = self._workspace(native.rms_norm_backward_workspace)
            native.rms_norm_backward(
                hidden, self.weight, self.eps, self.d_out, self.d_sum, *gradients, workspace
            )

    def _launch_poly(self):
        native, routing = library(), (self.offsets, self.ids, self.expert_map, self.first_expert)
        norm = self.x, self.mul, self.weight, self.bias, self.scores, *routing, self.eps, self.clamp
        native.poly_norm_forward(*norm, self.write_zeros, self._result("out", self.shape))
        if self.d_out is not None:
            native.poly_norm_backward(
                *norm,
                self.d_out,
                *map(self._gradient, ("x", "mul")),
                *(self._gradient(name, wanted=self.learns) for name in ("weight", "bias")),
                self._gradient("scores"),
                self._workspace(native.poly_norm_backward_workspace),
            )
