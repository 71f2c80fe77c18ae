hydra:
  run:
    dir: run
  sweep:
    dir: runs/${hydra.job.name}-sweep-${now:%Y%m%d-%H%M%S-%f}
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: orthotrain ${hydra.job.name}
    header: 'usage: ${hydra.help.app_name} [-m] [key=value ...]

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: WARNING
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
      hydra:
        level: INFO
      hydra_plugins:
        level: INFO
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: RUN
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.run.dir='run'
    task:
    - data.path='squares.txt'
    - model.layers=1
    - model.heads=1
    - model.width=4
    - model.mlp_width=4
    - model.sequence_length=16
    - model.dropout=0.1
    - optimizer.lr=0.05
    - trainer.steps=8
    - trainer.batch_size=4
    - trainer.device=cpu
    - trainer.log_every=1
    - trainer.eval_every=3
    - trainer.eval_tokens=128
    - trainer.sample_tokens=0
  job:
    name: train
    chdir: null
    override_dirname: data.path='squares.txt',model.dropout=0.1,model.heads=1,model.layers=1,model.mlp_width=4,model.sequence_length=16,model.width=4,optimizer.lr=0.05,trainer.batch_size=4,trainer.device=cpu,trainer.eval_every=3,trainer.eval_tokens=128,trainer.log_every=1,trainer.sample_tokens=0,trainer.steps=8
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: .
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: orthotrain_conf
      schema: pkg
      provider: orthotrain
    - path: ''
      schema: structured
      provider: schema
    output_dir: run
    choices:
      sweep: null
      experiment: null
      model: tiny
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
