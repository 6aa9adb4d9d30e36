"""What gpuvigil costs, beside the textbook pipeline and the floor."""
