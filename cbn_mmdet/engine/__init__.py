"""Running a config: the Runner, distributed launch, checkpoints, resume, the work directory and error translation."""
