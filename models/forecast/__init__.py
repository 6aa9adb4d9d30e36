"""The model that forecasts each GPU's next hard fault."""
