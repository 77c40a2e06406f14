# The whole model, and Audio Only. Both trials train to their end.
generator: stargate
settings:
  training.minutes: 60
space:
  audio_only: [false, true]
search: grid
early_stopping: {rungs: 1}
