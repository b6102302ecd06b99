"""The single-tensor and foreach back ends, and the operators that their generated code calls."""
