"""TensorBoard logging, as a listener."""
