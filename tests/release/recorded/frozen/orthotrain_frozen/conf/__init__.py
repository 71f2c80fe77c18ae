"""This plugin's Hydra configs. Hydra reads a package only if it has this file."""
