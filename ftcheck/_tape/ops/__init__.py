"""What it takes to run one op again: its class, its random numbers and its backend flags."""
