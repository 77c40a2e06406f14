import itertools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from gestures.motion import rotations
from gestures.motion.formats import euler_curves
from tests.properties import given_seeded

ORDERS = ["".join(order) for order in itertools.permutations("XYZ")]
RANDOM_ROTATIONS = Rotation.random(200, rng=0)
QUATERNIONS = torch.from_numpy(RANDOM_ROTATIONS.as_quat())


def assert_same_rotation(actual, expected, tolerance=1e-6):
    assert (Rotation.from_quat(actual.numpy()).inv() * expected).magnitude().max() < tolerance


@pytest.mark.parametrize("order", ORDERS)
def test_euler_angles_match_scipy(order):
    angles = RANDOM_ROTATIONS.as_euler(order)
    np.testing.assert_allclose(rotations.to_euler(QUATERNIONS, order), angles, atol=1e-9)
    assert_same_rotation(rotations.from_euler(torch.from_numpy(angles), order), RANDOM_ROTATIONS)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("middle", [90, -90, 89.999])
def test_euler_round_trip_in_gimbal_lock(order, middle):
    locked = Rotation.from_euler(order, [[30, middle, -70]], degrees=True)
    angles = rotations.to_euler(torch.from_numpy(locked.as_quat()).float(), order)
    assert_same_rotation(rotations.from_euler(angles, order), locked, 1e-5)


def test_expmaps_matrices_and_products_match_scipy():
    np.testing.assert_allclose(
        rotations.to_expmap(QUATERNIONS), RANDOM_ROTATIONS.as_rotvec(), atol=1e-9
    )
    np.testing.assert_allclose(
        rotations.to_matrix(QUATERNIONS), RANDOM_ROTATIONS.as_matrix(), atol=1e-9
    )
    assert_same_rotation(
        rotations.from_expmap(torch.from_numpy(RANDOM_ROTATIONS.as_rotvec())), RANDOM_ROTATIONS
    )
    assert_same_rotation(
        rotations.multiply(QUATERNIONS, QUATERNIONS.flip(0)),
        RANDOM_ROTATIONS * RANDOM_ROTATIONS[::-1],
    )


def test_slerp_and_average_are_sign_invariant():
    actual = rotations.slerp(QUATERNIONS[0], -QUATERNIONS[1], torch.tensor([0.3]))
    assert_same_rotation(actual, Slerp([0, 1], RANDOM_ROTATIONS[:2])(0.3))
    mixed_signs = torch.stack([QUATERNIONS[0], -QUATERNIONS[1], QUATERNIONS[2]])[:, None]
    assert_same_rotation(
        rotations.average(rotations.compute_scatter_matrices(mixed_signs)),
        RANDOM_ROTATIONS[:3].mean(),
    )


def test_expmap_is_continuous_near_pivot():
    crossing_180_degrees = rotations.from_expmap(
        torch.linspace(2.8, 3.5, 20)[:, None] * torch.eye(3)[1]
    )
    expmaps = rotations.to_expmap(
        rotations.align_hemisphere(crossing_180_degrees, rotations.make_identity()),
        near=crossing_180_degrees[5],
    )
    assert expmaps.diff(dim=0).abs().max() < 0.05


def test_expmap_gradient_is_finite_at_identity():
    vector = torch.zeros(3, requires_grad=True)
    rotations.from_expmap(vector).sum().backward()
    torch.testing.assert_close(vector.grad, torch.full((3,), 0.5))


# Conversions are singular at 90° and 180°, so sample those angles often.
ANGLE = st.sampled_from([0.0, 90.0, -90.0, 180.0, -180.0, 89.9995, 1e-5]) | st.floats(-720, 720)
EULER_ANGLES = st.tuples(ANGLE, ANGLE, ANGLE)


@given_seeded(
    200, angles=EULER_ANGLES, source_order=st.sampled_from(ORDERS), order=st.sampled_from(ORDERS)
)
def test_conversions_preserve_arbitrary_rotations(angles, source_order, order):
    expected = Rotation.from_euler(source_order, angles, degrees=True)
    quaternion = rotations.from_euler(torch.tensor(angles).deg2rad(), source_order)
    for signed in (quaternion, -quaternion):
        assert_same_rotation(
            rotations.from_euler(rotations.to_euler(signed, order), order), expected, 1e-5
        )
        assert_same_rotation(rotations.from_expmap(rotations.to_expmap(signed)), expected, 1e-5)
        np.testing.assert_allclose(rotations.to_matrix(signed), expected.as_matrix(), atol=1e-5)


@given_seeded(100, first=EULER_ANGLES, second=EULER_ANGLES, weight=st.floats(0, 1))
def test_slerp_follows_shortest_arc_at_constant_speed(first, second, weight):
    start, end = rotations.from_euler(torch.tensor([first, second]).deg2rad(), "ZXY")
    interpolated = rotations.slerp(start, end, torch.tensor([weight]))
    start_rotation, middle_rotation, end_rotation = Rotation.from_quat(
        torch.stack([start, interpolated, end]).numpy()
    )
    total_angle = (start_rotation.inv() * end_rotation).magnitude()
    partial_angles = [
        (start_rotation.inv() * middle_rotation).magnitude(),
        (middle_rotation.inv() * end_rotation).magnitude(),
    ]
    np.testing.assert_allclose(
        partial_angles, [weight * total_angle, (1 - weight) * total_angle], atol=1e-5
    )


@given_seeded(60, start=EULER_ANGLES, axis=st.integers(0, 2), order=st.sampled_from(ORDERS))
def test_euler_curves_are_exact_and_continuous(start, axis, order):
    angles = np.array(start) + np.arange(2100)[:, None] * np.eye(3)[axis] * 2
    expected = Rotation.from_euler(order, angles, degrees=True)
    local_rotations = torch.from_numpy(expected.as_quat()).float()[:, None]
    curve = np.concatenate(
        [block[:, 0] for _, block in euler_curves.iter_euler_blocks(local_rotations, [0], order)]
    )
    assert (
        Rotation.from_euler(order, curve, degrees=True).inv() * expected
    ).magnitude().max() < 1e-4
    midpoints = Rotation.from_euler(order, (curve[1:] + curve[:-1]) / 2, degrees=True)
    assert np.degrees((midpoints.inv() * expected[1:]).magnitude().max()) < 2.5
