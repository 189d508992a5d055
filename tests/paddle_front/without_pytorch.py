"""A Paddle user's program, in a process where PyTorch cannot be imported and none of ours may try."""

import sys


class NoPyTorch:
    @staticmethod
    def find_spec(name, *_):
        if name != "torch":
            return
        frame = sys._getframe(1)
        while "importlib" in frame.f_globals["__name__"]:
            frame = frame.f_back
        # tvm-ffi looks for it, and does without.
        assert not frame.f_globals["__name__"].startswith("tilesieve"), f"{frame} imports PyTorch"
        raise ModuleNotFoundError("No module named 'torch'", name="torch")


def main():
    import paddle

    import tilesieve.compat
    import tilesieve.paddle as ts

    tilesieve.compat.install()
    import flashmask
    from flashmask.cp_balance.cp_balance import balance_flashmask_input
    from flashmask.cute.interface import _flash_attn_fwd
    from flashmask.frontend.paddle import flashmask_attention
    from flashmask.utils import bshd_slice_contiguous_kv

    x = paddle.randn([1, 6, 2, 8], "float64")
    x.stop_gradient = False
    visible = paddle.block_diag([paddle.ones([n, n]).tril() for n in (2, 4)]).astype("float64")
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    weights = (paddle.einsum("bqhd,bkhd->bhqk", normed, x) / 8**0.5).exp() * visible
    expected = paddle.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True), x)
    (expected_gradient,) = paddle.grad(expected.square().sum(), x)

    ends = paddle.to_tensor([2, 2, 6, 6, 6, 6], "int32").reshape([1, 1, 6, 1])
    for out in (
        ts.attention(ts.rms_norm(x), x, x, ts.masks.documents([2, 4])),
        flashmask_attention(ts.rms_norm(x), x, x, ends, causal=True),
        flashmask.flashmask_attention(ts.rms_norm(x), x, x, ends, causal=True),
    ):
        assert paddle.allclose(out, expected)
        assert paddle.allclose(paddle.grad(out.square().sum(), x)[0], expected_gradient)
    assert paddle.allclose(ts.neighborhood_attention(x, x, x, 6), _flash_attn_fwd(x, x, x)[0])
    assert bshd_slice_contiguous_kv(x, x, 1, 2)[0].shape == [1, 2, 2, 8]
    assert len(balance_flashmask_input(paddle.zeros([1, 1, 256, 4], "int32"), 2, 0, 128)[1]) == 2
    assert "torch" not in sys.modules


if __name__ == "__main__":
    sys.meta_path.insert(0, NoPyTorch)
    main()
