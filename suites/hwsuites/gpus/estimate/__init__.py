"""`hwbench estimate`: a training step's memory and time on devices that it has not run on.

`tracing` lists a step's operations, `devices` gathers what is known of each device, `timing` prices
the one at the rates of the other, and `rows` does so for every device and recipe.
"""
