"""The configs of `orthotrain bench`, which Hydra reads as pkg://orthotrain_bench.conf."""
