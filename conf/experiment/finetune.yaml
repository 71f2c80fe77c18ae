# @package _global_
# It sets nothing, since init_from brings the defaults for fine-tuning by itself.
