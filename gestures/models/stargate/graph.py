"""The motion encoder: spatio-temporal graph convolutions over the skeleton, based on STGAE."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.models.cpu_modules import PointwiseConv2d
from gestures.models.stargate.config import GraphConfig
from gestures.motion.pose_space import PoseSpace

PARTITIONS = ("self", "bones", "indirect")


def build_adjacency_matrices(space: PoseSpace) -> Tensor:
    """Return (3, joints, joints) matrices, each symmetric and normalized by degree.

    Bone edges connect a joint to its nearest generated ancestor. Indirect edges connect left and
    right joints, and joints at the same level of adjacent fingers.
    """
    skeleton, joints = space.skeleton, space.joints
    bones = [
        (joint, parent)
        for joint in joints
        for parent in [
            ancestor for ancestor in skeleton.get_ancestors(joint) if ancestor in joints
        ][:1]
    ]
    indirect = [
        (a, b) for a, b in zip(joints, space.mirror_joints, strict=True) if a != b and b in joints
    ]
    for arm in space.anatomy.arms:
        indirect += [
            edge for edge in _find_finger_edges(space, arm.end) if set(edge) <= set(joints)
        ]
    matrices = torch.zeros(len(PARTITIONS), len(joints), len(joints))
    for matrix, edges in zip(matrices, ([(j, j) for j in joints], bones, indirect), strict=True):
        for a, b in edges:
            matrix[joints.index(a), joints.index(b)] = matrix[joints.index(b), joints.index(a)] = 1
    weight = matrices.sum(-1).clamp_min(1).rsqrt()
    return matrices * weight[:, :, None] * weight[:, None, :]


def _find_finger_edges(space: PoseSpace, wrist: int) -> list[tuple[int, int]]:
    skeleton = space.skeleton

    def is_finger_joint(joint: int) -> bool:
        return joint != wrist and len(skeleton.children[joint]) == 1

    fingers = [
        [tip, *itertools.takewhile(is_finger_joint, skeleton.get_ancestors(tip))]
        for tip in skeleton.get_subtree(wrist)[1:]
        if not skeleton.children[tip]
    ]
    if len(fingers) < 2:
        return []
    # Files list fingers in any order, so sort them by distance from the outermost fingertip.
    tips = space.compute_positions(torch.zeros(space.channels))[[finger[0] for finger in fingers]]
    distances = torch.cdist(tips, tips)
    finger_order = distances[distances.sum(1).argmax()].argsort().tolist()
    return [
        edge
        for a, b in itertools.pairwise(finger_order)
        for edge in zip(fingers[a], fingers[b], strict=False)
    ]


def _build_norm(config: GraphConfig, channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels) if config.norm == "batch" else nn.GroupNorm(1, channels)


class GraphBlock(nn.Module):
    """A graph convolution and then a temporal one, on (batch, channels, frames, joints)."""

    def __init__(self, config: GraphConfig, in_channels: int, out_channels: int, stride: int):
        super().__init__()
        key_width = len(PARTITIONS) * max(out_channels // 4, 1)
        self.stride = stride
        self.queries = PointwiseConv2d(in_channels, key_width)
        self.keys = PointwiseConv2d(in_channels, key_width, bias=False)
        self.values = PointwiseConv2d(in_channels, len(PARTITIONS) * out_channels)
        self.temporal = nn.Sequential(
            _build_norm(config, out_channels),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, (config.kernel, 1), padding="same", bias=False),
            _build_norm(config, out_channels),
            nn.ReLU(),
        )
        self.shortcut = (
            nn.Identity()
            if in_channels == out_channels
            else PointwiseConv2d(in_channels, out_channels)
        )

    def compute_adjacency(self, hidden: Tensor, adjacency: Tensor) -> Tensor:
        """Return (batch, 3, joints, joints): `adjacency` plus attention between trajectories."""
        queries, keys = (_split_partitions(layer(hidden)) for layer in (self.queries, self.keys))
        return adjacency + (queries.mT @ keys / queries.shape[2] ** 0.5).softmax(-2)

    def forward(self, hidden: Tensor, adjacency: Tensor) -> Tensor:
        messages = _split_partitions(self.values(hidden)) @ self.compute_adjacency(
            hidden, adjacency
        )
        aggregated = messages.sum(1).unflatten(1, (-1, hidden.shape[2]))
        hidden = self.temporal(aggregated) + self.shortcut(hidden)
        return F.avg_pool2d(hidden, (self.stride, 1), ceil_mode=True) if self.stride > 1 else hidden


def _split_partitions(hidden: Tensor) -> Tensor:
    """(batch, 3 × channels, frames, joints) -> (batch, 3, channels × frames, joints)."""
    return hidden.reshape(hidden.shape[0], len(PARTITIONS), -1, hidden.shape[3])


class MotionEncoder(nn.Module):
    def __init__(self, config: GraphConfig, space: PoseSpace):
        super().__init__()
        self.frame_stride = config.frame_stride
        self.adjacency = nn.Parameter(build_adjacency_matrices(space))
        self.blocks = nn.ModuleList(
            GraphBlock(config, *channels, stride=1 + index % 2)
            for index, channels in enumerate(itertools.pairwise((3, *config.channels)))
        )
        self.summary = nn.Sequential(
            nn.Linear(2 * config.channels[-1] * len(space.joints), config.latent),
            nn.LayerNorm(config.latent),
        )

    def to_node_features(self, history: Tensor) -> Tensor:
        """(batch, frames, channels) -> (batch, 3, subsampled frames, joints)."""
        subsampled = history[:, (history.shape[1] - 1) % self.frame_stride :: self.frame_stride]
        return subsampled.unflatten(-1, (-1, 3)).permute(0, 3, 1, 2).contiguous()

    def forward(self, history: Tensor) -> Tensor:
        """(batch, frames, channels) -> (batch, latent)."""
        hidden = self.to_node_features(history)
        for block in self.blocks:
            hidden = block(hidden, self.adjacency)
        return self.summary(torch.cat([hidden.mean(2), hidden[:, :, -1]], 1).flatten(1))

    def compute_last_adjacency(self, history: Tensor) -> Tensor:
        """(batch, frames, channels) -> the last block's (batch, 3, joints, joints) adjacency."""
        hidden, (*blocks, last_block) = self.to_node_features(history), self.blocks
        for block in blocks:
            hidden = block(hidden, self.adjacency)
        return last_block.compute_adjacency(hidden, self.adjacency)  # type: ignore[operator]
