//! What planners know about a GPU. It is plain data, so any GPU can be planned for anywhere.

mod limits;
mod path;
mod resources;

pub use path::KernelPath;
pub(crate) use resources::Resources;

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
    /// Whether every call takes the portable kernels, as `FERROGEMM_PORTABLE=1` asks.
    #[doc(hidden)]
    pub forces_portable: bool,
}

/// Name, capability, multiprocessors, KiB of shared memory, MiB of L2, GB/s.
type Model = (&'static str, (u32, u32), u32, u32, u32, u32);

const MODELS: &[Model] = &[
    ("h100", (9, 0), 132, 227, 50, 3352),
    ("h100-pcie", (9, 0), 114, 227, 50, 2039),
    ("h200", (9, 0), 132, 227, 60, 4814),
    ("h800", (9, 0), 132, 227, 50, 3352),
    ("h20", (9, 0), 78, 227, 60, 4023),
    ("a100", (8, 0), 108, 163, 40, 2039),
    ("a10", (8, 6), 72, 99, 6, 600),
    ("l4", (8, 9), 58, 99, 48, 300),
    ("l40s", (8, 9), 142, 99, 96, 864),
    ("rtx4090", (8, 9), 128, 99, 72, 1008),
    ("b200", (10, 0), 148, 227, 126, 7672),
    ("b300", (10, 3), 148, 227, 126, 7672),
    ("rtx5090", (12, 0), 170, 99, 96, 1792),
];

/// Older cards lack BF16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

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
            forces_portable: false,
        })
    }

    pub(crate) fn check_is_supported(&self) -> Result<()> {
        if self.capability >= OLDEST_CAPABILITY {
            return Ok(());
        }
        let (name, (major, minor)) = (&self.name, self.capability);
        Err(Error::Unsupported(format!(
            "the kernels need compute capability {}.{} or later; {name} has {major}.{minor}",
            OLDEST_CAPABILITY.0, OLDEST_CAPABILITY.1
        )))
    }
}
