"""Update rules as published, in float64. They share no code with what they check."""
