"""Fine-tuning: adapters, and objectives other than the next token."""
