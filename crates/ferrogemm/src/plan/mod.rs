//! From a problem and a device to kernels and launches. Pure, so any GPU can be planned for anywhere.

pub(crate) mod device;
