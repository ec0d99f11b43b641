"""Region: connected fused nodes as one node, which the library runs from one execution plan.

Its inputs are those of its nodes. The first REGION_HOST_INPUT_COUNT stay on the host on CUDA, and
are "" where unused: onnxruntime sets a memory type only for a declared input. Input 0 can only be
the float16 type tensor, which stops onnxruntime's CPU provider from upcasting the whole region.

The attribute `body` has a line for each node, in execution order:

    OP_TYPE NAME INPUT,... OUTPUT_NAME,... ATTRIBUTE:TYPE=VALUE ...

An input is a value's number: its index among the region's inputs, followed by the outputs of all
nodes. The attribute `outputs` lists the numbers of the region's outputs. TYPE is `int`, `float`,
`floats` or `string`. Names and strings are percent-encoded.
"""

REGION_OP_TYPE = "Region"
REGION_OPSET = 2
REGION_HOST_INPUT_COUNT = 160
MAX_REGION_PLAN_COUNT = 128  # cached input shapes; the least recently used is evicted
