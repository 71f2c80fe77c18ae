# @package _global_
# It changes nothing, so that a sweep over experiments can have the defaults among them.
