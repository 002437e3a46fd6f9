"""The terminal's face of amldask: Invoke tasks, amlhpc's three commands, and their output."""
