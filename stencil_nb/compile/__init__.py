"""From Python source to kernels: capture, IR, passes, schedule and back ends."""
