from dataclasses import replace

import torch

from tests.support import get_synthetic_take


def test_resampling_preserves_duration_and_uses_shortest_arc():
    motion = get_synthetic_take().motion[:30]
    flipped = replace(motion, rotations=motion.rotations * (-1) ** torch.arange(30)[:, None, None])
    upsampled = flipped.resample(100)
    assert len(upsampled) == 100
    torch.testing.assert_close(
        upsampled.positions()[::10], motion.positions()[::3], atol=1e-5, rtol=0
    )
    assert (
        upsampled.positions().diff(dim=0).norm(dim=-1).max()
        <= motion.positions().diff(dim=0).norm(dim=-1).max()
    )
