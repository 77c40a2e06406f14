"""Runs a generator's `encode` and `step` on a batch of utterances. All generation uses this."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise

import torch

from gestures.inference.runtime import Runtime
from gestures.inference.utterance import Utterance
from gestures.models.generator import Generator, Tensors
from gestures.models.layers import select_chunk

# This bounds memory on long recordings, and is large enough for efficient matrix products.
MAX_FRAMES_PER_CALL = 1024


def count_chunks(generator: Generator, frame_count: int) -> int:
    """Return the number of chunks that cover `frame_count` frames."""
    return -(-frame_count // generator.timing.chunk)


@torch.no_grad()
def generate_ready_chunks(
    generator: Generator,
    runtime: Runtime,
    utterances: Iterable[Utterance],
    max_frames: int = MAX_FRAMES_PER_CALL,
) -> None:
    """Generate each utterance's ready chunks, up to `max_frames` rounded up to whole chunks."""
    max_chunks = count_chunks(generator, max_frames)
    chunk_counts = {utterance: utterance.count_ready_chunks(max_chunks) for utterance in utterances}
    get_chunk_count = chunk_counts.__getitem__
    # In descending order, the utterances that need another step are always the first rows.
    batch = sorted(filter(get_chunk_count, chunk_counts), key=get_chunk_count, reverse=True)
    if not batch:
        return
    encoded = {
        count: runtime.encode(collate_speech(generator, list(group), count), count)
        for count, group in groupby(batch, get_chunk_count)
    }
    # `states[i]` is the batch's state after `i` steps.
    states, step_poses = [_concatenate_batches([utterance.state for utterance in batch])], []
    for index in range(chunk_counts[batch[0]]):
        active = [utterance for utterance in batch if chunk_counts[utterance] > index]
        noise = torch.stack([utterance.sample_noise(index) for utterance in active])
        chunks = [select_chunk(group, index) for count, group in encoded.items() if count > index]
        poses, state = runtime.step(
            _concatenate_batches(chunks),
            {name: values[: len(active)] for name, values in states[-1].items()},
            noise.to(generator.device, non_blocking=True),
        )
        step_poses.append(poses)
        states.append(state)
    # Converting the whole batch to rotations in one call amortizes the per-operator overhead.
    counts = list(map(get_chunk_count, batch))
    poses = torch.cat(
        [step[row] for row, count in enumerate(counts) for step in step_poses[:count]]
    )
    motion = generator.poses.to_motion(poses, generator.features.fps)
    offsets = accumulate((count * generator.timing.chunk for count in counts), initial=0)
    for row, (start, end) in enumerate(pairwise(offsets)):
        final_state = {name: values[row : row + 1] for name, values in states[counts[row]].items()}
        batch[row].commit_chunks(motion[start:end], final_state)


def collate_speech(
    generator: Generator, utterances: Sequence[Utterance], chunk_count: int
) -> Tensors:
    """Return the input of `encode` for the next `chunk_count` chunks of each utterance."""
    device, vocabulary = generator.device, [torch.zeros(generator.dataset_metadata.word_width)]
    rows = [utterance.compute_features(chunk_count, vocabulary) for utterance in utterances]
    batch = {name: torch.stack([row[name] for row in rows]).to(device) for name in rows[0]}
    speakers = torch.cat([utterance.state["speaker"] for utterance in utterances])
    return generator.standardize(batch, torch.stack(vocabulary).to(device)) | {"speaker": speakers}


def _concatenate_batches(batches: Sequence[Tensors]) -> Tensors:
    if len(batches) == 1:
        return batches[0]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
