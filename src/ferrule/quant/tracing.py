"""Shows the launches to compilers and dispatch modes as opaque calls, which fill tensors that the graph allocates."""

import torch

from ferrule.quant import fp4, fp8, tensor

fill_fp4 = torch.library.custom_op("ferrule::fp4_quantize", fp4.fill, mutates_args=["data", "scales"])
fill_fp8 = torch.library.custom_op("ferrule::fp8_quantize", fp8.fill, mutates_args=["data", "found"])
fill_values = torch.library.custom_op("ferrule::fp4_dequantize", tensor.fill, mutates_args=["out"])
