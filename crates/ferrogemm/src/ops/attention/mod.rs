//! Fused attention over tensors and caches: the forward pass, without the matrix of scores.

mod cluster;
mod cpu;
mod dense;
mod gpu;
mod job;
mod kernel;
mod latent;
mod maps;
mod options;
mod paged;
mod parameters;
mod plan;
pub(crate) mod sample;
mod split;
mod tiling;

pub use dense::Attention;
use job::AttentionJob;
pub use latent::LatentAttention;
pub use paged::PagedAttention;

use crate::cuda::queue::Queue;
use crate::op::Job;
use crate::{Result, Settings};

/// The layouts of caches, for what writes them.
pub(crate) mod caches {
    pub(crate) use super::job::{
        Axes, CacheFormat, Heads, LATENT_SIZE, ROPE_SIZE, SCALED_BYTES, SCALED_VALUES,
    };
    pub(crate) use super::latent::latent_keys;
    pub(crate) use super::options::check_cache;
}

pub(crate) mod internals {
    pub use super::job::CacheFormat;
    pub use super::kernel::AttentionKernel;
    pub use super::tiling::AttentionTiling;
}

/// Which corner of the matrix of scores a causal mask's diagonal passes through. The two agree
/// when there are as many queries as keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Causal {
    /// The first query sees only the first key, as in torch.
    TopLeft,
    /// The last query sees every key, as when the earlier keys come from a cache.
    BottomRight,
}

impl Job for AttentionJob {
    fn is_empty(&self) -> bool {
        self.out.shape.contains(&0) || self.sequences == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, self) }
    }
}
