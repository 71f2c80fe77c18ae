# @package _global_
# The best learning rate at three widths. The heads grow with the width, and so does the MLP.
#   orthotrain report FOLDER --plot rates.png --against optimizer.lr
model:
  mlp_ratio: 2.75

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.width: 64,128,256
      optimizer.lr: 3e-4,1e-3,3e-3,1e-2,3e-2
