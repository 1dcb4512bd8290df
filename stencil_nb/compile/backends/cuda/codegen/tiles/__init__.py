"""Source for the passes that `schedule/gpu/tiles` plans: the control code's part, and the kernel."""
