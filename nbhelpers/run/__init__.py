"""Running a program on a target, reading what it says, and checking its answer."""
