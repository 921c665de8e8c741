"""An ordinary Flower app. Only its server knows of FedThorn."""
