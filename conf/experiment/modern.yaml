# @package _global_
# Choices that recent small models make, for any `model`. sweep=modern compares it with the default.
model:
  qk_norm: true
  activation: relu2
  logit_cap: 15
  window: [32, null] # every other layer sees the whole sample
optimizer:
  name: muon
  schedule: wsd
