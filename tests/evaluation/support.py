"""Datasets written without Ray, and fakes of the official model files with random weights."""

import numpy as np
import torch
from torch import nn

from gestures.common import storage
from gestures.corpus import dataset
from gestures.evaluation.metrics.extractor import Extractor, ExtractorConfig
from gestures.evaluation.metrics.synchrony import compute_synchrony_terms
from gestures.models.features import extract_take_features, set_statistics
from gestures.models.generator import DatasetMetadata
from gestures.motion.conform import estimate_heading
from gestures.motion.skeleton import Joint, Skeleton


def write_dataset(path, takes):
    """`takes` maps `speaker/name` to (split, take)."""
    root, entries = storage.resolve_path(path), []
    for index, (name, (split, take)) in enumerate(takes.items()):
        entries.append(
            dataset.ManifestEntry(
                id=name,
                speaker=name.partition("/")[0],
                status="ok",
                split=split,
                shard=f"takes/{index}.parquet",
                seconds=len(take.audio) / 16_000,
                has_emotions=bool(take.emotions),
            )
        )
        dataset.write_shard(root / entries[-1].shard, entries[-1], take)
    reference = dataset.ReferenceTake(
        take=name, stamp="", skeleton=take.motion.skeleton, heading=estimate_heading(take.motion)
    )
    manifest = dataset.Manifest(kind="folder", reference=reference, takes=entries)
    storage.write_json(root / dataset.MANIFEST_FILE, manifest.model_dump(mode="json"))
    return path


def compute_synchrony(arm_positions, fps, audio):
    return float(compute_synchrony_terms(arm_positions, fps, audio).mean())


def make_random_extractor(take, seed=0):
    torch.manual_seed(seed)
    metadata = DatasetMetadata(skeleton=take.motion.skeleton, speakers=("anyone",), word_width=0)
    extractor = Extractor(ExtractorConfig(), metadata)
    _, sums = extract_take_features(take, extractor.features, extractor.poses)
    set_statistics(extractor, sums | {"pivot": extractor.poses.pivot})
    return extractor.eval()


def make_beat_skeleton():
    """A skeleton with BEAT's upper-body joint names and order, and arbitrary bone offsets."""
    joints = []

    def add_chain(parent_name, names, offset):
        parent = [joint.name for joint in joints].index(parent_name) if parent_name else -1
        for name in names:
            joints.append(Joint(name=name, parent=parent, offset=offset, order="XYZ"))
            parent = len(joints) - 1

    add_chain(None, ["Hips", "Spine", "Spine1", "Neck", "Neck1", "Head"], (0, 0.1, 0))
    for side, x in (("Right", -1), ("Left", 1)):
        add_chain("Spine1", [f"{side}Shoulder", f"{side}Arm"], (0.08 * x, 0.02, 0))
        add_chain(f"{side}Arm", [f"{side}ForeArm", f"{side}Hand"], (0.27 * x, 0, 0))
        for finger_index, finger in enumerate(("Middle", "Ring", "Pinky", "Index", "Thumb")):
            suffixes = ("1", "2", "3") if finger in ("Middle", "Thumb") else ("", "1", "2", "3")
            names = [f"{side}Hand{finger}{suffix}" for suffix in suffixes]
            add_chain(f"{side}Hand", names, (0.03 * x, 0, 0.004 * finger_index))
    return Skeleton(joints=tuple(joints))


def make_beat_network(width=300):
    """BEAT's encoder as an `nn.Module`, with the parameter names of the official checkpoint."""

    def make_block(in_channels, out_channels, kernel_size, stride):
        layers = (
            nn.Conv1d(in_channels, out_channels, kernel_size, stride),
            nn.BatchNorm1d(out_channels),
        )
        return nn.Sequential(*layers, nn.LeakyReLU(0.2))

    torch.manual_seed(0)
    hidden_width = 2 * width
    network = nn.Sequential()
    network.net = nn.Sequential(
        make_block(141, width, 3, 1),
        make_block(width, hidden_width, 3, 1),
        make_block(hidden_width, hidden_width, 4, 2),
        nn.Conv1d(hidden_width, width, 3),
    )
    network.flatten = nn.Flatten()
    network.out_net = nn.Sequential(
        *(
            nn.Linear(12 * width, 2 * hidden_width),
            nn.BatchNorm1d(2 * hidden_width),
            nn.LeakyReLU(1.0),
        ),
        *(
            nn.Linear(2 * hidden_width, hidden_width),
            nn.BatchNorm1d(hidden_width),
            nn.LeakyReLU(1.0),
        ),
        nn.Linear(hidden_width, width),
    )
    network.fc_mu = nn.Linear(width, width)
    with torch.no_grad():
        network(3 + 2 * torch.randn(8, 141, 34))  # Updates the batch norm running statistics.
    return network.eval()


def save_beat_checkpoint(path, network):
    state = {f"module.pose_encoder.{name}": value for name, value in network.state_dict().items()}
    torch.save({"model_state": state | {"module.decoder.0.bias": torch.ones(3)}, "epoch": 9}, path)
    return str(path)


def save_beat2_checkpoint(path, sizes=((330, 330, 210), (210, 210, 120), (120, 240), (240, 240))):
    """`sizes` gives each block's input channels, output channels and optional pooled channels."""
    torch.manual_seed(0)
    state = {}
    for index, (in_channels, out_channels, *pooled_channels) in enumerate(sizes):
        block = {
            "residual.1.weight": torch.rand(out_channels),
            "residual.1.bias": torch.rand(out_channels),
        }
        for name, kernel_size in (("residual.0", 4), ("shortcut", 1)):
            block[f"{name}.weight"] = (
                torch.randn(out_channels, in_channels, kernel_size) / in_channels**0.5
            )
            block[f"{name}.mask"] = torch.randint(
                2, (out_channels, in_channels, kernel_size)
            ).float()
            block[f"{name}.bias"] = 0.1 * torch.randn(out_channels)
        if pooled_channels:
            block["common.0.weight"] = (
                torch.randn(*pooled_channels, out_channels) / out_channels**0.5
            )
        state |= {f"encoder.layers.{index}.0.{name}": value for name, value in block.items()}
    torch.save({"model_state": state}, path)
    return str(path)


def save_body_model(path, joint_count=55):
    rng = np.random.default_rng(0)
    np.savez(
        path,
        v_template=rng.normal(0, 0.4, (80, 3)),
        shapedirs=rng.normal(0, 0.01, (80, 3, 400)),
        J_regressor=rng.dirichlet(np.full(80, 0.1), joint_count),
        hands_meanl=rng.normal(0, 0.2, 45),
        hands_meanr=rng.normal(0, 0.2, 45),
        joint2num=np.array({"Pelvis": 0}),  # The real file also contains pickled entries.
    )
    return str(path)
