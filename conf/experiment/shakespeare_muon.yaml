# @package _global_
# Another name for `shakespeare`.
defaults:
  - shakespeare
