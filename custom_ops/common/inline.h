// Marks a function that both the CPU kernels and the CUDA kernels inline.
#pragma once

#ifdef __CUDACC__
#define ONNXOPT_INLINE __device__ __forceinline__
#else
#define ONNXOPT_INLINE [[gnu::always_inline]] inline
#endif
