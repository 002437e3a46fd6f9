"""A pool's jobs: describing, recording, submitting, watching and ending them."""
