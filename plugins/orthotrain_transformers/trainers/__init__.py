"""`gate_trainer`: one step of a user's own `Trainer`, against the plainest settings."""
