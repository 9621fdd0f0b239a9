"""What all other folders stand on: storage, Ray, signals, progress and compilation."""
