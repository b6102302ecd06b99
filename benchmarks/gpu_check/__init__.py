"""`make gpu-check`: tests and times the GPU back ends on real hardware, in stages."""
