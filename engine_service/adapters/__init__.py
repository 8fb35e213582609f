"""LoRA adapters: from the files of peft to the terms that kernels add to each row."""
