"""The compilers in torch: Dynamo, the tracer with Inductor behind it, and TorchScript."""
