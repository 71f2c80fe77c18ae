"""Hydra configs, which Hydra reads as pkg://orthotrain_conf."""
