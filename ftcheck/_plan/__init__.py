"""Choosing what to keep, on a graph of plain numbers. Nothing here touches a tensor."""
