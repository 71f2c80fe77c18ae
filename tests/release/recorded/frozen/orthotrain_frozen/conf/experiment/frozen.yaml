# @package _global_
# orthotrain train experiment=frozen
ops:
  rmsnorm: "frozen"
plugins:
  "frozen":
    save_scale: false
