defaults:
  - base
  - optional bench_model: ${model}
  - _self_
