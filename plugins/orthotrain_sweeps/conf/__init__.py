"""The example sweeps, which Hydra reads as pkg://orthotrain_sweeps.conf."""
