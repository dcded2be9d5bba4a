"""Credit, prices, tiers, and reports of what was spent."""
