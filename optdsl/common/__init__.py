"""What both the compiler and the runtime use. It imports neither."""
