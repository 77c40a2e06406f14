"""The grammar of the synthetic corpus, and the rules that map its speech to motion.

- A loud word triggers a stroke. The transcript does not show which words are loud.
- Each of a few keywords triggers a pose.
- Each speaker has a posture. All speakers have the same voice, so only the name identifies them.
- Each emotion has a voice style and a pose.
"""

from dataclasses import dataclass, replace

import numpy as np

from gestures.motion.formats.smplx import SKELETON

Pose = dict[str, tuple[float, float, float]]  # Exponential maps by joint, in degrees.

# (probability, words). A sentence takes one word from each entry, in order, with that probability.
GRAMMAR = (
    (1.0, "we they people friends children everyone you"),
    (0.2, "never"),
    (1.0, "found made carried wanted showed painted opened watched moved brought"),
    (0.2, "me"),
    (1.0, "the this that another our"),
    (0.8, "big small quiet yellow simple heavy lovely strange"),
    (1.0, "garden window picture table river story market letter engine basket"),
    (0.8, "up down today again slowly outside together later"),
    (0.3, "and then because but so"),
)
WORDS = [word for _, words in GRAMMAR for word in words.split()]

RELAXED_POSE: Pose = {
    "left_shoulder": (0, -5, -62),
    "right_shoulder": (0, 5, 62),
    "left_elbow": (0, -65, 0),
    "right_elbow": (0, 65, 0),
    **{
        name: (0, 0, -15 if name.startswith("left") else 15)
        for name in SKELETON.names[25:]
        if "thumb" not in name
    },
}
UPPER_BODY_JOINTS = ("spine1", "spine2", *SKELETON.names[12:22])


@dataclass(frozen=True)
class EmotionStyle:
    speed: float  # The playback rate of the voice, which also shifts its pitch.
    brightness: float  # The spectral tilt, from -1 (low-pass) to 1 (high-pass).
    pose: Pose


@dataclass(frozen=True)
class Rules:
    """The poses that speech triggers. Each is an offset that is added to `RELAXED_POSE`."""

    keywords: dict[str, Pose]
    stroke: Pose
    postures: dict[str, Pose]  # By speaker.
    emotion_styles: dict[str, EmotionStyle]  # By emotion.


DEFAULT_RULES = Rules(
    keywords={
        "big": {
            "left_shoulder": (0, 0, 50),
            "right_shoulder": (0, 0, -50),
            "left_elbow": (0, 40, 0),
        },
        "up": {"left_shoulder": (0, -25, 105), "left_elbow": (0, 30, 0)},
        "you": {"left_shoulder": (-20, -60, 35), "left_elbow": (0, 55, 0)},
        "never": {"head": (0, 35, 0), "spine2": (0, 20, 0)},
    },
    stroke={"right_elbow": (0, 38, 0), "right_wrist": (0, 0, -20)},
    postures={
        "upright": {"spine2": (-5, 0, 0)},
        "leaning": {"spine1": (12, 0, 0), "left_elbow": (0, -25, 0), "right_elbow": (0, 25, 0)},
        "open": {"spine1": (0, 0, 6), "left_shoulder": (0, 0, 18), "right_shoulder": (0, 0, -18)},
    },
    emotion_styles={
        "neutral": EmotionStyle(1.0, 0.0, {}),
        "happiness": EmotionStyle(1.15, 0.7, {"head": (-14, 0, 0), "spine3": (-5, 0, 0)}),
        "sadness": EmotionStyle(0.87, -0.8, {"head": (20, 0, 0), "spine3": (8, 0, 0)}),
    },
)


def make_rules(seed: int) -> Rules:
    """Return `DEFAULT_RULES` if `seed` is 0, and otherwise random keywords, poses and joints."""
    if not seed:
        return DEFAULT_RULES
    rng = np.random.default_rng(seed)
    # No two rules use the same joint axis, so that each can be measured independently.
    axes = [(joint, axis) for joint in (*UPPER_BODY_JOINTS, "spine3") for axis in range(3)]
    unused_axes = [axes[index] for index in rng.permutation(len(axes))]

    def sample_pose(min_degrees: float, max_degrees: float) -> Pose:
        angles: dict[str, np.ndarray] = {}
        for joint, axis in (unused_axes.pop(), unused_axes.pop()):
            angle = rng.choice([-1, 1]) * rng.uniform(min_degrees, max_degrees)
            angles.setdefault(joint, np.zeros(3))[axis] = angle
        return {joint: (x, y, z) for joint, (x, y, z) in angles.items()}

    return Rules(
        keywords={str(word): sample_pose(25, 60) for word in rng.choice(WORDS, 5, replace=False)},
        stroke=sample_pose(15, 35),
        postures={speaker: sample_pose(8, 20) for speaker in DEFAULT_RULES.postures},
        emotion_styles={
            name: replace(style, pose=sample_pose(6, 16))
            for name, style in DEFAULT_RULES.emotion_styles.items()
        },
    )


def get_pose_angles(pose: Pose) -> np.ndarray:
    """Return `pose` as (skeleton joints, 3) exponential maps in degrees, zero for other joints."""
    angles = np.zeros((len(SKELETON.joints), 3))
    angles[SKELETON.get_joint_indices(pose)] = np.reshape(list(pose.values()), (-1, 3))
    return angles
