"""`search`: grid search for the compound scaling coefficients alpha, beta and gamma."""
