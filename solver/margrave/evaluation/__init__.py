"""Model evaluation on test, training or out-of-fold rows."""
