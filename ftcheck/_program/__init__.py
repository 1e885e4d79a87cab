"""The program primitive: a pure function of tensors as one node under every transform."""
