preset: tiny
pose.joints: elbows
text.encoder.name: gestures-tests/bert
speech: {audio_channels: [4, 4], text_channels: [4, 4]}
graph: {channels: [2], latent: 4}
decoder.width: 4
training: {steps: 4, batch_size: 2, learning_rate: 0.1}
