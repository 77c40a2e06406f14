# The whole model, and each ablation on its own. Every trial trains to its end.
generator: semgest
settings:
  training.minutes: 60
space:
  ablation:
    - {}
    - {projection: false}
    - {fusion: concatenation}
    - {fusion: speech}
    - {fusion: semantics}
    - {audio_encoder: tcn}
    - {alignment: cosine}
search: grid
early_stopping: {rungs: 1}
