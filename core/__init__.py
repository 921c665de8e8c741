"""What every party needs: scenario, data, models, training and weights."""
