"""Files, recipes and migrations. No other code knows an earlier release."""
