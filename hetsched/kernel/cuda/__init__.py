"""Reading CUDA and HIP into the same IR as OpenCL C, with no toolkit."""
