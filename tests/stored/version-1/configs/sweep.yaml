generator: semgest
preset: tiny
settings:
  pose.joints: elbows
  text.encoder.name: gestures-tests/clip
  chunk_frames: 12
  transformer: {width: 4, heads: 1, feedforward: 4}
  audio: {width: 4, heads: 1, feedforward: 4, patch: 8}
  frames.channels: [4, 4]
  training: {steps: 2, batch_size: 2, learning_rate: 0.1}
space:
  loss.lambda_joint: {log_uniform: [0.1, 100]}
trials: 2
early_stopping: {rungs: 2, grace: 2}  # ASHA stops neither trial.
extractor_steps: 2
