"""What a job will need: storage, memory and time, from its data or from a description of them."""
