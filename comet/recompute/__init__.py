"""`recompute=`: checkpoints blocks to meet a budget, and checks their second runs."""
