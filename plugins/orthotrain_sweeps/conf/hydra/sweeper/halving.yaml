# Successive halving over the listed grid. Hydra builds only sweepers from its own namespace, so
# the sweeps plugin builds this one.
_target_: orthotrain_sweeps.halving.Halving
factor: 3 # one in so many settings goes on from each rung, and runs so many times as long
rungs: 2 # the pauses before the end
params: null
