"""What is there only for Dynamo and Inductor. Each module is imported when a trace first needs it."""
