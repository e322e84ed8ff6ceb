"""The colours of the plots and the page alike."""

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "fp64": "#000000",
    "fp32": "#0072B2",
    "tf32": "#56B4E9",
    "fp16": "#E69F00",
    "fp16-accumulation": "#CC79A7",
    "bf16": "#009E73",
    "e4m3": "#D55E00",
    "e5m2": "#882255",
    "fp8+quant": "#AA4499",
    "fp8-block+quant": "#999933",
    "nvfp4+quant": "#0072B2",
    "hwoptim": "#D55E00",
    "torch-fused": "#56B4E9",
    "torch-foreach": "#CC79A7",
    "torch-forloop": "#777777",
    "hwoptim-stochastic": "#D55E00",
    "hwoptim-kahan": "#D55E00",
    "hwoptim-master": "#D55E00",
    "hwoptim-master24": "#D55E00",
    "torch-fused-fp32": "#56B4E9",
    "bitsandbytes": "#882255",
    "torchao": "#AA4499",
    **dict.fromkeys(("hwoptim-ns-auto", "hwoptim-ns-fp16", "hwoptim-ns-fp32"), "#D55E00"),
    "deepspeed": "#0072B2",
    "torch-compile": "#000000",
    "optimi": "#009E73",
    "lion-pytorch": "#E69F00",
}
OTHER_COLOUR = "#999933"
REGRESSION_COLOUR = "#D55E00"
# From Paul Tol's muted palette, which is as safe. Devices and precisions never share a legend.
DEVICE_COLOURS = (
    *("#332288", "#CC6677", "#44AA99", "#999933", "#882255"),
    *("#88CCEE", "#117733", "#AA4499", "#DDCC77"),
)


def colour_of(name: str) -> str:
    return COLOURS.get(name, OTHER_COLOUR)


def device_colour(position: int) -> str:
    return DEVICE_COLOURS[position % len(DEVICE_COLOURS)]
