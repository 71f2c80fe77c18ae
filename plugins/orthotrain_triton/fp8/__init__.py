"""The projections with FP8 products, which `trainer.precision=fp8` chooses."""
