"""What jobs, pools and messages are, and what is decided about them. Nothing here reads or writes."""
