"""The code that a function runs: its bytecode, its variables, and the libraries that it calls."""
