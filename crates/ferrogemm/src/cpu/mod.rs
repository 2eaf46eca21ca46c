//! The operations on host memory.
