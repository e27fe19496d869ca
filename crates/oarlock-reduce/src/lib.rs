//! Internal to oarlock: element types and SIMD reduction kernels.
