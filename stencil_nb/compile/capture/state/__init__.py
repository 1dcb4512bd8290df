"""What a capture knows: values, variables, guards and the program so far."""
