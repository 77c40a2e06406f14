"""Helpers for deterministic Hypothesis property tests."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

_EDGE_CASE_BYTES = [
    b"",
    b"\0",
    b"\n",
    b'"',
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b"\t",
    b"-",
    b"\xff" * 4,
    b"\0" * 4,
]
_EDGE_CASE_BYTES += [
    b"nan",
    b"1e999",
    b"1e-999",
    b"9" * 400,
    b"null",
    b"true",
    b"[]",
    b"{}",
    b"\\ud800",
]


def given_seeded(max_examples, **strategies):
    options = settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: options(given(**strategies)(test))


# Each edit is (offset as a fraction of the file size, deleted byte count, replacement bytes).
BYTE_EDITS = st.lists(
    st.tuples(
        st.integers(0, 9999).map(lambda fraction: fraction / 10_000),
        st.sampled_from([0, 1, 1, 2, 4, 30, 10**9]),
        st.sampled_from(_EDGE_CASE_BYTES) | st.binary(max_size=4),
    ),
    min_size=1,
    max_size=3,
)


def apply_edits(data, edits):
    for fraction, length, replacement in edits:
        offset = int(fraction * len(data))
        data = data[:offset] + replacement + data[offset + length :]
    return data
