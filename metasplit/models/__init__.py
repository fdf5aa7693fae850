"""Models as functions of weights and a prepared batch, with tasks as the leading axis."""
