"""Opening turns composite layers and subclassed models into one flat graph of stock layers."""
