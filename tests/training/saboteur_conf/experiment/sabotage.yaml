# @package _global_
plugins:
  saboteur:
    step: 77
