import av
import numpy as np
import pytest

from gestures.inference.incremental_decoding import PcmDecoder, WordAssembler


def test_text_fragments_are_assembled_into_words_with_increasing_times():
    assembler = WordAssembler()
    assert assembler.add_fragments([("wel", 0, 0.3)], 0) == [("wel", 0, 0.3)]
    assert assembler.add_fragments([], 0.3) == []
    words = assembler.add_fragments([("come home", 0, 0.9)], 0.5)
    assert [word.text for word in words] == ["welcome", "home"]
    np.testing.assert_allclose([word[1:] for word in words], [(0, 0.9), (1, 1.4)])
    # The previous fragment ends at 1.4 s, after the end of its audio at 0.8 s.
    assert assembler.add_fragments([(". Go", 0, 0.4)], 0.8)[-1].start == pytest.approx(1.6)


def test_mulaw_decoding_matches_ffmpeg():
    codec, all_codes = av.CodecContext.create("pcm_mulaw", "r"), bytes(range(256))
    codec.sample_rate, codec.layout = 8000, "mono"
    [frame] = codec.decode(av.Packet(all_codes))
    actual = PcmDecoder("mulaw").decode_bytes(all_codes)
    np.testing.assert_array_equal(actual, frame.to_ndarray()[0])
