"""The defaults that depend on the machine. Each pair is for a GPU, and for anything else."""

SIZES = {"prompts_per_step": (16, 4), "eval_limit": (500, 100)}
MAX_TOKENS = (1024, 256)
BY_MACHINE = ("dtype", "max_tokens", *SIZES)
