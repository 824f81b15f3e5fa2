"""What torch keeps for a whole process or thread, such as autocast, TF32, seeds and tracing, and the clock."""
