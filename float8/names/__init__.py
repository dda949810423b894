"""What files call a model's layers. Checkpoints, exports and LoRAs all read the same tables."""
