"""Takes the gradient of the logits in, and gives those of the inputs out."""
