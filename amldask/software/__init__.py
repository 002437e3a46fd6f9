"""How the user's packages and code reach the nodes."""
