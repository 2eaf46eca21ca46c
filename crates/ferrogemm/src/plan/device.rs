//! What the planner knows about a GPU.

use crate::{Error, Result};

/// A GPU's model and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceSpec {
    /// The product name.
    pub name: String,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    /// The number of multiprocessors.
    pub sm_count: u32,
    /// The most shared memory that one block may have, in bytes.
    pub shared_bytes_per_block: u32,
    /// The size of the L2 cache in bytes.
    pub l2_bytes: u32,
    /// Peak memory bandwidth in GB/s.
    pub memory_gb_per_s: u32,
}

/// Name, capability, multiprocessors, KiB of shared memory, MiB of L2, GB/s.
type Model = (&'static str, (u32, u32), u32, u32, u32, u32);

const MODELS: &[Model] = &[
    ("h100", (9, 0), 132, 227, 50, 3352),
    ("h100-pcie", (9, 0), 114, 227, 50, 2039),
    ("h200", (9, 0), 132, 227, 60, 4814),
    ("h800", (9, 0), 132, 227, 50, 3352),
    ("h20", (9, 0), 78, 227, 60, 4023),
];

impl DeviceSpec {
    /// A known model, such as `"h100"`, to plan for without having it.
    #[doc(hidden)]
    pub fn named(name: &str) -> Result<Self> {
        let model = MODELS.iter().find(|model| model.0.eq_ignore_ascii_case(name));
        let &(name, capability, sm_count, shared_kib, l2_mib, memory_gb_per_s) =
            model.ok_or_else(|| {
                let names: Vec<_> = MODELS.iter().map(|model| model.0).collect();
                Error::invalid("gpu", format!("one of {}", names.join(", ")), format!("{name:?}"))
            })?;
        Ok(Self {
            name: name.into(),
            capability,
            sm_count,
            shared_bytes_per_block: shared_kib << 10,
            l2_bytes: l2_mib << 20,
            memory_gb_per_s,
        })
    }
}
