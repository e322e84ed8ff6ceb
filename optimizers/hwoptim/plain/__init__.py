"""Update rules in torch operations, for tensors that raw addresses cannot serve."""
