"""In the engine's process: the scheduler, which asks the K controller for a plan every step."""
