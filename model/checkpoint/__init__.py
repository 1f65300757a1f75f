"""What a checkpoint's files say: its config, its tensors and where to fetch them. No torch is needed."""
