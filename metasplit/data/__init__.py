"""Files become a uint8 store, and a store becomes episodes."""
