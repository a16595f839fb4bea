"""GRPO and supervised fine-tuning, on one optimiser loop."""
