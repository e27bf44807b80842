"""Lookup's kernels get through Huawei's compiler at real sizes."""

import torch

from tests.ascend.test_lowering import assert_all_lower, recording


def test_lookup_alone_lowers(device):
    from vllm_accel.worker.v2.spec_decode.lookup.drafter import Lookup
    from vllm_accel.worker.v2.spec_decode.lookup.inputs import Drafted, History

    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=device)

    with recording() as launches:
        for k in (1, 7, 16):
            lookup = Lookup(History(zeros(2, 4096), zeros(2), 151_936), k)
            longs = zeros(2, dtype=torch.int64), zeros(2, k, dtype=torch.int64)
            lookup.draft(Drafted(longs[0], zeros(2), zeros(2), longs[1], k))
    assert len({launch["name"] for launch in launches}) == 2
    assert_all_lower(launches)
