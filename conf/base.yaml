# What every command shares. `schema` is the command's dataclass, which holds the defaults.
defaults:
  - schema
  - _self_
  - model: tiny
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none

# With the microseconds, two commands started together get a folder each.
hydra:
  run:
    dir: runs/${hydra.job.name}-${now:%Y%m%d-%H%M%S-%f}
  sweep:
    dir: runs/${hydra.job.name}-sweep-${now:%Y%m%d-%H%M%S-%f}
  help:
    app_name: orthotrain ${hydra.job.name}
    header: |
      usage: ${hydra.help.app_name} [-m] [key=value ...]
  hydra_logging: # Hydra's own news, but not that of every library
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
      hydra_plugins:
        level: INFO
