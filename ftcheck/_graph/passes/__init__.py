"""Pure functions from graph to graph, and the facts about nodes that they share."""
