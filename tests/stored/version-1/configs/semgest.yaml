preset: tiny
pose.joints: elbows
text.encoder.name: gestures-tests/clip
chunk_frames: 12
transformer: {width: 4, heads: 1, feedforward: 4}
audio: {width: 4, heads: 1, feedforward: 4, patch: 8}
frames.channels: [4, 4]
training: {steps: 4, batch_size: 2, learning_rate: 0.1}
