import pytest

torch = pytest.importorskip("torch")

from softops.attention import attention  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
builtin_attention = torch.nn.functional.scaled_dot_product_attention


def inputs(length, **options):
    torch.manual_seed(0)
    return [torch.randn(2, 4, length, 16, device=DEVICE, **options) for _ in range(3)]


@pytest.mark.parametrize("length", [1, 33, 256])
@pytest.mark.parametrize("block", [8, 64])
def test_equals_pytorchs(length, block, record_property):
    record_property("device", DEVICE)
    tensors = inputs(length)
    expected = builtin_attention(*tensors)
    torch.testing.assert_close(attention(*tensors, block), expected, atol=1e-4, rtol=1e-4)


def test_gradients_equal_pytorchs():
    tensors = inputs(40, dtype=torch.float64, requires_grad=True)
    ours = torch.autograd.grad(attention(*tensors, 16).square().sum(), tensors)
    theirs = torch.autograd.grad(builtin_attention(*tensors).square().sum(), tensors)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_memory_stays_below_that_of_the_scores():
    tensors = inputs(4096)
    attention(*inputs(8))  # The first product allocates cuBLAS's workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(*tensors)
    scores_bytes = 2 * 4 * 4096 * 4096 * 4
    assert torch.cuda.max_memory_allocated() - before < scores_bytes / 4
