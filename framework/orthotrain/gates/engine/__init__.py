"""The engine picks combinations, runs checks and finds culprits. It knows no op or model."""
