"""What only a GPU's kernels do, shown with their schemas and shapes."""

import torch

from nanbench.tracing.attention import AttentionFinder
from nanbench.tracing.calls import Call
from nanbench.tracing.operations import Operation


def test_cudnns_attention_is_seen_though_its_sums_have_a_fourth_axis():
    query, key, value = torch.randn(3, 2, 4, 5, 8)
    sums = (query @ key.mT * 300).logsumexp(-1, keepdim=True)
    call = Call(torch.ops.aten._scaled_dot_product_cudnn_attention.default, (query, key, value, None, True), {})
    found = AttentionFinder().find(Operation(call, None, (value, sums)))
    assert torch.equal(found.logits, sums.abs().amax((2, 3)).flatten())


def test_sync_batch_norm_is_known_to_write_its_running_statistics():
    values, mean, inverse, running_mean, running_var, counts = torch.randn(6, 4).unbind()
    arguments = values, mean, inverse, running_mean, running_var, 0.1, 1e-5, counts
    call = Call(torch.ops.aten.batch_norm_gather_stats_with_counts.default, arguments, {})
    assert set(map(id, call.written)) == {id(running_mean), id(running_var)}
