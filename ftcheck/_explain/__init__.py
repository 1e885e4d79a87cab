"""`explain`: what a function keeps and recomputes, and how its memory moves."""
