//! Which architecture's kernels a call uses.

use std::fmt;

use crate::{DeviceSpec, Settings};

/// A set of kernels for the tensor cores. What a tuned path lacks, the portable one computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KernelPath {
    /// `mma.sync` and `cp.async`, which every card from Ampere on has.
    Portable,
    /// `wgmma` and TMA.
    Hopper,
    /// `tcgen05` and tensor memory.
    Blackwell,
}

impl KernelPath {
    /// The path of a call with these settings.
    pub fn of(device: &DeviceSpec, settings: &Settings) -> Self {
        match device.capability {
            _ if settings.portable || device.forces_portable => Self::Portable,
            (9, 0) => Self::Hopper,
            (10, 0 | 3) => Self::Blackwell,
            _ => Self::Portable,
        }
    }
}

impl fmt::Display for KernelPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Portable => "portable",
            Self::Hopper => "Hopper",
            Self::Blackwell => "Blackwell",
        })
    }
}
