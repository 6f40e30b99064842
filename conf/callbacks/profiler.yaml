# Profile a few steps, after the first ones have warmed up.
profiler:
  _target_: lm.callbacks.Profiler
  skip: 3
  steps: 5
